"""Scripts as `fiar plan` reads them, against what bash passes to the server."""

import subprocess

import pytest

from fiar.tools.plan.launch import find_servers

SCRIPTS = [
    "LEN=512; vllm serve m $((LEN * 2)) $(( ($LEN + 1) / 2 % 7 )) $((LEN > 4 ? 1 : 2))",
    'W=no; A=(-tp 8); if [ "$W" = yes ]; then A=(-tp 1 -dp 8); fi; vllm serve m "${A[@]}"',
    "N=4; if [[ $N -gt 4 ]]; then R=a; elif [[ $N == 4* && ! -n $X ]]; then R=b; else R=c; fi\n"
    "vllm serve $R",
    'A=1; [ "$A" = 2 -o "$A" = 1 -a -z "$B" ] && R=a || R=b; test x$A != x && R+=c; vllm serve $R',
    "N=3; (( N > 2 )) && R=a; (( N == 2 )) && R=b; ! false && S=c; vllm serve $R $S",
    'N=8\nwhile getopts "t:" o; do case $o in t) N=$OPTARG;; esac; done\nvllm serve m -tp $N',
    'N=${1:-8}\nwhile [[ $# -gt 0 ]]; do N=$2; shift 2; done\nvllm serve m -tp "$N"',
    'G=h200; case "$G" in a100|l4) N=2;; h*) N=4;; *) N=8;; esac; vllm serve m $N',
    'N=2; f() { local N=$1; shift; M=$N$1; }; f 4 x; g() { vllm serve "$@" $N $M; }; g "a b" ""',
    "N=2; pick() { [ $1 = a ] && return; N=4; }; pick a; (N=8); echo | N=9; vllm serve m $N",
    'size() { echo 4; }; vllm serve m -tp "$(size)" $(echo a b)',
    "for n in 1 2 4 8; do [ $n = 1 ] && continue; [ $n = 4 ] && break; A+=$n; done; vllm serve $A",
    "cat >/dev/null <<EOF\nvllm serve other -tp 2\nEOF\nvllm serve m -tp 4",
    'K=3; J=$(cat <<EOF\n{"k": $K,\n "m": "a"}\nEOF\n)\nvllm serve m -sc "$J"',
    'P=/a/b/Model.x; vllm serve ${P##*/} ${P%.*} ${P#*/} ${P%%/b*} ${P,,} "$P $P"x',
    'J=${J:-\'{"a": 1}\'}; K="${K:-{\\"a\\":1}}"; vllm serve m "$J" "$K" a\\ b \'$J\' "\\$J"',
    'A=(a "b c"); E=(); vllm serve "${A[@]}" ${A[@]} "${A[*]}" "${E[@]}" ${#A[@]} "${A[1]}" $A',
    'set -euo pipefail; set -- m -tp 4; export A=1 B="x y"; vllm serve "$@" $# $B >/dev/null -n 2',
    "cd . && mkdir -p . && N=4 && vllm serve m -tp $N 2>&1 --port 1",
    "N=2; N=4 true; C='vllm serve m -tp $N'; eval \"$C\"",
    "bash -c 'N=$1; vllm serve m -tp $N' -- 4",
    "N=1; if true; then N=4; else exit 0; fi; vllm serve m $N; exit; vllm serve other",
]


@pytest.mark.parametrize("script", SCRIPTS)
def test_the_server_gets_what_bash_gives_it(script, tmp_path):
    (program := tmp_path / "vllm").write_text(f"#!/bin/sh\nprintf '%s\\0' \"$@\" >{tmp_path}/given")
    program.chmod(0o700)
    subprocess.run(["bash", "-c", script], env={"PATH": f"{tmp_path}:/usr/bin:/bin"}, check=True)
    (server,) = find_servers([script], {})
    assert ["serve", *server.arguments] == (tmp_path / "given").read_text().split("\0")[:-1]


@pytest.fixture(autouse=True)
def m(model):
    model({"hidden_size": 4096, "dtype": "bfloat16"}, "m")


@pytest.mark.parametrize(
    ("script", "cause"),
    [
        ("vllm serve m -tp $(nvidia-smi -L | wc -l)", "-tp depends on $(nvidia-smi -L | wc -l)"),
        ("N=8; if [ -f x ]; then N=1; fi; vllm serve m -tp $N", "`if [ -f x ]; then N=1; fi`"),
        ("A=(-tp 8); grep x y && A+=(--enforce-eager); vllm serve m ${A[@]}", "--enforce-eager"),
        ("N=2; f() { probe && return; N=4; }; f; vllm serve m -tp $N", "-tp depends on"),
        ("N=2; while probe; do N=$((N * 2)); done; vllm serve m -tp $N", "`while probe"),
        ("N=2; pick() { local -n out=$1; out=4; }; pick N; vllm serve m -tp $N", "local -n out"),
        ("case a in a) N=2;& b) N=4;; esac; vllm serve m -tp $N", "-tp depends on"),
        ("N=2; ((N++)); vllm serve m -tp $N", "N++"),
        ("N=2; read N <file; vllm serve m -tp $N", "read N"),
        ("vllm serve m -tp 4 --max-num-seqs $((SEQS * 2))", "$((SEQS * 2))"),
        ("vllm serve m -tp 4 --max-num-seqs $SEQS", "$SEQS, which is not set"),
        ("vllm serve m -tp 4 $(cat flags)", "$(cat flags)"),
        ('vllm serve m "$@"', "$@, which is not set"),
        ("export FIAR_MAX_WORKSPACE=$(probe); vllm serve m -tp 4", "FIAR_MAX_WORKSPACE depends"),
        ("probe && export VLLM_BATCH_INVARIANT=1; vllm serve m -tp 4", "VLLM_BATCH_INVARIANT"),
    ],
)
def test_what_cannot_be_worked_out_is_refused_by_name(cli, script, cause):
    message = cli.refusal("plan", "--", script)
    assert cause in message and "put `fiar plan --` before" in message


@pytest.mark.parametrize(
    "script",
    [
        'A="-tp 4"; if [ $(hostname) != a ]; then A="$A --headless -r 1"; fi; vllm serve m $A',
        "vllm serve m --host $(hostname -i) --port $PORT -tp 4",
        '[ -z "$TOKEN" ] && { echo missing; exit 1; }; vllm serve m -tp 4',
        "case $1 in start) vllm serve m -tp 4;; stop) pkill vllm;; esac",
        "#!/bin/bash\n#SBATCH --nodes=2\n#SBATCH --gres=gpu:h100:2\n"
        "srun vllm serve m -tp $((SLURM_NNODES * SLURM_GPUS_ON_NODE))",
        "N=4\ncat >s.yaml <<EOF\ntensor-parallel-size: $N\nEOF\nvllm serve m --config s.yaml",
        "cat >go.sh <<'EOF'\nvllm serve m -tp $1\nEOF\nchmod +x go.sh; bash go.sh 4",
        '[Service]\nEnvironment="N=4"\nExecStart=/opt/bin/vllm serve m -tp ${N}',
        "ID=$(docker run -d $MOUNTS $IMAGE m -tp 4)",
    ],
)
def test_what_does_not_bear_on_the_plan_does_not_stop_it(cli, script):
    assert cli.json("plan", "--", script)["tp"] == 4


def test_what_was_assumed_is_said(cli):
    script = 'source site.sh; N=8; [ "$SMALL" = 1 ] && N=2; vllm serve m -tp $N'
    report = cli.json("plan", "--", script)
    assert report["tp"] == 8
    assert "site.sh sets are left out" in report["notes"][0] and "$SMALL" in report["notes"][1]
    assert cli.json("plan", "--", script, env={"SMALL": "1"})["tp"] == 2


@pytest.mark.parametrize("between", ["  # --enforce-eager \\\n", "  --port 1\n", ""])
def test_flags_that_a_shell_would_drop_get_a_note(cli, between):
    report = cli.json("plan", "--", f"vllm serve m \\\n{between}  -tp 4")
    assert report["tp"] == 4
    assert any("A shell would drop it" in note for note in report["notes"]) == bool(between)


@pytest.mark.parametrize(
    "script",
    [
        "f() { f; }; f",
        "f() { a; b; }; g() { f; f; f; f; f; f; }\n"
        "for a in $L; do for b in $L; do for c in $L; do g; done; done; done",
    ],
)
def test_a_script_that_never_ends_is_refused(cli, script):
    assert "to read" in cli.refusal("plan", "--", script, env={"L": "x " * 100})
