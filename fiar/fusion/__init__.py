"""Fuses a model's own all-reduce and RMSNorm under torch.compile. See docs/compile.md."""

from fiar.fusion.inductor_pass import FusionPass, enable
from fiar.fusion.rewrite import Report

__all__ = ["FusionPass", "Report", "enable"]
