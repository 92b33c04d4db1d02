"""Finds failures in server logs, and explains them. No torch."""
