"""The backends: one small interface, and one file for each."""
