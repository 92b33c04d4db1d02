"""Attention-side fixes for speculative decoding. Importing this package loads no torch."""

from fiar.serving.padding import Batch, Dispatcher

__all__ = ["Batch", "Dispatcher"]
