# shellcheck shell=bash
# Sourced by the other scripts: sets up system packages and virtual environments in the checkout.

cd "$(dirname "${BASH_SOURCE[0]}")/.." || exit

# Python compiles the modules that it imports, a small part of what is installed, and keeps them.
unset PYTHONDONTWRITEBYTECODE

# These call into vLLM or FlashInfer, whose releases differ.
# shellcheck disable=SC2034
VERSION_DEPENDENT_TESTS=(
    tests/vllm tests/attention tests/capacity tests/allreduce/test_mnnvl.py tests/bench/test_attention.py
)

# apt_install PACKAGE...: installs those that are missing, or says how to.
apt_install() {
    local missing=() package sudo=()
    command -v apt-get >/dev/null || { echo "No apt here. The tests need: $*" >&2 && return; }
    for package in "$@"; do
        dpkg-query -W -f '${Status}' "$package" 2>/dev/null | grep -q 'ok installed' ||
            missing+=("$package")
    done
    ((${#missing[@]})) || return 0
    ((EUID == 0)) || sudo=(sudo)
    echo "Installing system packages: ${missing[*]}" >&2
    "${sudo[@]}" apt-get update -qq
    "${sudo[@]}" env DEBIAN_FRONTEND=noninteractive \
        apt-get install -qq -y --no-install-recommends "${missing[@]}" >/dev/null
}

uv() {
    if [[ ! -x .venv-tools/bin/uv ]]; then
        python3 -m venv .venv-tools
        .venv-tools/bin/pip install --quiet --disable-pip-version-check uv
    fi
    .venv-tools/bin/uv "$@"
}

# enter_environment FOLDER PYTHON REQUIREMENT...: makes or updates it with uv, and activates it.
enter_environment() {
    local folder=$1 python=$2
    shift 2
    [[ -x $folder/bin/python ]] || uv venv --quiet --python "$python" "$folder"
    echo "Setting up $folder. The first time, this downloads several GB." >&2
    uv pip install --quiet --python "$folder" "$@"
    VIRTUAL_ENV=$(realpath "$folder")
    export VIRTUAL_ENV PATH=$VIRTUAL_ENV/bin:$PATH
}

# Everything that the default tests use. FlashInfer comes at the release that vLLM pins.
enter_test_environment() {
    apt_install g++ openmpi-bin mpich iproute2 shellcheck
    enter_environment .venv-test python3 --editable '.[test,vllm]' vllm==0.36.0
    install_sglang
}

# Into a folder that only tests/sglang puts on the path, with no second copy of torch or CUDA.
install_sglang() {
    uv pip install --quiet --python "$VIRTUAL_ENV" --target "$VIRTUAL_ENV/sglang" --no-deps \
        sglang==1.0.1 transformers==5.19.0 'meteorjson>=3.13,<4' gguf zstandard \
        soundfile datasets pandas pyarrow multiprocess xxhash # for its server and benchmark client
}

enter_oldest_vllm_environment() {
    enter_environment .venv-vllm027 "$(find_python_312)" --editable '.[test,vllm]' 'vllm==0.27.*'
}

# The FlashInfer that vLLM 0.27 pins needs Python 3.12.
find_python_312() {
    local python
    for python in python3.12 "$HOME"/.pyenv/versions/3.12*/bin/python .venv-python312/bin/python; do
        "$python" -c '' 2>/dev/null && echo "$python" && return
    done
    if command -v micromamba >/dev/null; then
        micromamba create -q -y -p "$PWD/.venv-python312" -c conda-forge python=3.12 >&2
        echo .venv-python312/bin/python
    else
        echo 3.12 # uv fetches one
    fi
}

# run_tests ARGUMENT...: pytest, two tests at a time unless they would share a GPU.
run_tests() {
    local workers=2
    ! nvidia-smi -L >/dev/null 2>&1 || workers=0
    OMP_NUM_THREADS=1 pytest -n "$workers" --dist loadgroup --no-loadscope-reorder "$@"
}
