"""What users run without fiar, a file each. No code of theirs is here: it is imported."""
