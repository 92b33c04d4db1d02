"""Kernel sources, and the loader that compiles them once."""
