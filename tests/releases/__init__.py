"""What each release stored and documented. Never edit a release's folder."""

from pathlib import Path

RELEASES = sorted(Path(__file__).parent.glob("[0-9]*"))
