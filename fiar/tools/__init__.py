"""The `fiar` command line."""
