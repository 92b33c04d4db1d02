"""The backends: one small interface, one file each, and the code that picks and drives them."""
