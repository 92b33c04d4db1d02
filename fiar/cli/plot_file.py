from fiar.cli.options import PLOT_FILE, check_plot_path, require_drawable  # noqa: F401
