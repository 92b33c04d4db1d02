"""`fiar plan`: from a server's launch command to its memory and routes. No torch."""
