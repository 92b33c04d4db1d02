"""The adapter for SGLang. docs/sglang.md is its manual."""

from fiar.errors import FiarError

SWITCH = "FIAR_SGLANG"


def register() -> None:
    """The `sglang.srt.plugins` entry point. It does nothing unless FIAR_SGLANG is on."""
    from fiar.serving.settings import given_variables, is_switched_on, read_settings

    try:
        if is_switched_on(SWITCH):
            read_settings(given_variables())
            from fiar.sglang import plugin

            plugin.install()
    except FiarError as error:  # SGLang would only log an Exception, and serve without fiar
        raise SystemExit(f"fiar: {error}") from error
