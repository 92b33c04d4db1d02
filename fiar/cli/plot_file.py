"""The file that `--plot` names. It is checked at once, and not after minutes of measuring."""

import os
from importlib.util import find_spec
from pathlib import Path

from fiar.cli.options import Parsed
from fiar.errors import UsageError
from fiar.files import require_writable

_SUFFIXES = (".png", ".svg", ".pdf")


def check_plot_path(path: str) -> str:
    """It also keeps a slip of the hand from overwriting a config."""
    if os.path.splitext(path)[1].lower() not in _SUFFIXES:
        raise UsageError(f"the file must end in {', '.join(_SUFFIXES)}, not {path!r:.200}")
    return os.path.expanduser(path)


PLOT_FILE = Parsed("file", lambda text: Path(check_plot_path(text)))


def require_drawable(path: Path) -> None:
    require_writable(path)
    if not find_spec("matplotlib"):
        raise UsageError("--plot needs matplotlib", remedy="Install fiar's plot extra")
