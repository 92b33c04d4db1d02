from fiar.cli.output import paragraph  # noqa: F401
