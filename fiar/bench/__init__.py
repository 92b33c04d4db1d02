"""Measurement: checked cases, timing methods, peers and profiles."""
