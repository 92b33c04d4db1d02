"""Text from users stays text in every command, and numbers are read one way."""

import pytest

from fiar import UsageError
from fiar.capacity.profile import Profile, Tuning, load_profile, save_profile
from fiar.capacity.units import VLLM_COUNT_UNITS, parse_count
from fiar.output import print_table, printable

BIDIRECTIONAL = "\u061c\u200e\u200f\u202a\u202b\u202c\u202d\u202e\u2066\u2067\u2068\u2069"
SPELLED = ascii(BIDIRECTIONAL)[1:-1]


def test_only_what_steers_a_terminal_is_spelled_out():
    assert printable(f"\x1b[2J\x9b{BIDIRECTIONAL}\u2028") == f"\\x1b[2J\\x9b{SPELLED}\\u2028"
    ordinary = "mod\xe8le\t\u6a21\u578b\xa0\u05d0\n"
    assert printable(ordinary) == ordinary


def test_no_command_prints_a_bidirectional_control(cli, tmp_path):
    model = tmp_path / f"model{BIDIRECTIONAL}"
    model.mkdir()
    (model / "config.json").write_text('{"hidden_size": 4096}')
    (model / "log").write_text(f"RuntimeError: CUDA out of memory. Tried {BIDIRECTIONAL}")
    for arguments in (
        ["plan", "--gpu", "h200", "--", "vllm", "serve", model, "-tp", 2, f"--x{BIDIRECTIONAL}"],
        ["plan", "--gpu", "h200", "--", "vllm", "serve", model / "missing"],
        ["explain", model / "log"],
        ["explain", model / "missing"],
        ["explain", "-", model],
    ):
        output = cli.run(*arguments).output
        assert SPELLED in output
        assert not set(BIDIRECTIONAL) & set(output)


def test_a_commented_table_leaves_only_its_data_bare(capsys):
    print_table(["name", "time\n(us)"], [["a", "1.50"], ["[b]", "-12.25"]], commented=True)
    assert capsys.readouterr().out.splitlines() == [
        "#         time",
        "# name    (us)",
        "  a       1.50",
        "  [b]   -12.25",
    ]


@pytest.mark.parametrize("value", [4096, 4096.0, " 4096\n", "4,096", "4_096", "4K", "4.096k"])
def test_a_count_in_any_usual_spelling(value):
    assert parse_count(value, units=VLLM_COUNT_UNITS) == 4096


@pytest.mark.parametrize("value", [0, -1, True, None, "", ".", "4.096", "4,09", "4k", "9" * 5000])
def test_what_is_no_count_is_refused_by_name(value):
    with pytest.raises(UsageError, match="hidden_size must be a whole number from 1 to"):
        parse_count(value, "hidden_size")


@pytest.mark.parametrize("size", ["4096.0", '"4096"'])
def test_a_profiles_sizes_are_read_as_other_tools_write_them(tmp_path, size):
    save_profile(Profile({}, (Tuning("cuda", 0, 4096),)), path := tmp_path / "profile.json")
    path.write_text(path.read_text().replace("4096", size))
    assert load_profile(path).tunings == (Tuning("cuda", 0, 4096),)
