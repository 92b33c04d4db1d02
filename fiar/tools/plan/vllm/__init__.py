"""What is particular to vLLM: its command line, its defaults, and how it fails without fiar."""
