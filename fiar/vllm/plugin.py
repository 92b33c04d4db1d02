"""The names that the vLLM plugin patches."""

from fiar.engines.vllm.patches import PATCHED_NAMES

__all__ = ["PATCHED_NAMES"]
