"""`fiar bench`: one harness, a file for each method, and a file for each baseline."""
