"""Runs a server without fiar and with it, under the same load. No torch."""
