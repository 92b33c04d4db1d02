"""The command line, run in this process."""

import json

from click.testing import CliRunner

from fiar.tools.main import main


class Cli:
    def run(self, *args, **options):
        return CliRunner().invoke(main, list(map(str, args)), catch_exceptions=False, **options)

    def text(self, *args, **options):
        result = self.run(*args, **options)
        assert result.exit_code == 0, result.output
        return result.stdout

    def json(self, *args, **options):
        return json.loads(self.text(*args, "--json", **options))

    def refusal(self, *args, **options):
        result = self.run(*args, **options)
        assert (result.exit_code, result.stdout) == (2, ""), result.output
        return result.stderr
