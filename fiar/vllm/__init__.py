"""The vLLM plugin, and its entry point. docs/vllm.md is its manual.

vLLM only logs an error in importing a plugin, and carries on without it. So this module imports
nothing that can fail, and all the work is done in `register`, whose errors stop the start-up.
"""

SWITCH = "FIAR_VLLM"


def register() -> None:
    """The `vllm.general_plugins` entry point. It does nothing unless FIAR_VLLM is on."""
    from fiar.serving.settings import is_switched_on

    if is_switched_on(SWITCH):
        from fiar.vllm import plugin

        plugin.install()
