"""What users run without fiar, a file each. Their code is imported, and none is copied here."""
