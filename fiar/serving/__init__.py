"""What both plugins share, and the demands that follow from a server's settings."""
