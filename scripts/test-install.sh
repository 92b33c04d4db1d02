#!/usr/bin/env bash
# Installs fiar outside the checkout, in a clean environment, and uses it there.
#
#   scripts/test-install.sh wheel|git [EXTRA]
set -euo pipefail
# shellcheck source=scripts/common.sh
source "$(dirname "$0")/common.sh"

origin=${1:-} extra=${2:-} folder=$(mktemp -d)
trap 'rm -rf "$folder"' EXIT
case $origin in
wheel)
    uv build --quiet --out-dir "$folder" # by way of the sdist, which is then tested too
    url=file://$(echo "$folder"/*.whl)
    ;;
git) url=git+file://$PWD ;; # what is committed
*) echo "usage: $0 wheel|git [EXTRA]" >&2 && exit 2 ;;
esac
uv venv --quiet --python python3 "$folder/venv"
uv pip install --quiet --python "$folder/venv" "fiar${extra:+[$extra]} @ ${url// /%20}"

checkout=$PWD
cd "$folder"
unset PYTHONPATH FIAR_CACHE_DIR XDG_CACHE_HOME
export PATH=$folder/venv/bin:$PATH TMPDIR=$folder CUDA_VISIBLE_DEVICES=
export VLLM_NO_USAGE_STATS=1 DO_NOT_TRACK=1 VLLM_HOST_IP=127.0.0.1
export OMPI_MCA_ess_singleton_isolated=1 # one MPI rank needs no daemon

# shows TEXT COMMAND...: the command succeeds, and prints that text.
shows() {
    local text=$1 output
    shift
    output=$("$@" 2>&1) && [[ $output == *"$text"* ]] && return
    echo "Expected '$text' from: $*"$'\n'"$output" >&2
    exit 1
}

case $extra in
"")
    for file in "$checkout"/fiar/{py.typed,tools/explain/*.toml,kernels/{*.{cc,h},gemm/*,gpu/*.*,gpu/steps/*}}; do
        cmp "$file" venv/lib/python3*/site-packages/"${file#"$checkout"/}"
    done
    shows "1-6, 10-24" fiar capacity --tp 8 --hidden 7168 --created-for 73x512
    shows "no C++ compiler" env HOME="$folder" CXX=absent fiar check --nproc 2 --hidden 64
    # The demo's job, in a home that even root cannot write. Then again, with its kernel damaged.
    shows "8 ranks on cpu, backend host" env HOME=/dev/null fiar check --nproc 8 --hidden 7168
    truncate --size 1000 fiar-"$UID"/host-*.so
    shows "backend host" env HOME=/dev/null fiar check --nproc 2 --hidden 64
    ;;
flashinfer) shows MNNVL python -c 'import flashinfer.comm; print(dir(flashinfer.comm))' ;;
mpi) shows "size 1" python -c 'import fiar; from mpi4py import MPI
print("size", fiar.init(MPI.COMM_WORLD).size())' ;;
plot)
    shows fiar-host fiar bench --tokens 1 --repeats 1 --plot times.png
    test -s times.png
    ;;
vllm) shows FunctionWrapper env FIAR_VLLM=1 python -c 'from vllm.config import VllmConfig
from vllm.plugins import load_general_plugins
load_general_plugins()
print(type(VllmConfig.__post_init__))' ;;
esac
[[ -z $extra ]] || shows "backend host" fiar check --nproc 2 --hidden 64
echo "OK: fiar${extra:+[$extra]} from $origin"
