# shellcheck shell=bash
# Sourced by the other scripts: sets up system packages and virtual environments in the checkout.

cd "$(dirname "${BASH_SOURCE[0]}")/.." || exit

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
    uv pip install --quiet --compile-bytecode --python "$folder" "$@"
    VIRTUAL_ENV=$(realpath "$folder")
    export VIRTUAL_ENV PATH=$VIRTUAL_ENV/bin:$PATH
}

# Everything that the default tests use. FlashInfer comes at the release that vLLM pins.
enter_test_environment() {
    apt_install g++ openmpi-bin mpich iproute2 shellcheck
    enter_environment .venv-test python3 --editable '.[test,vllm]' vllm==0.35.0
    use_packaged_nvcc_if_none
}

# vLLM's dependencies bring NVIDIA's compiler wheels, which is enough to compile the kernels.
use_packaged_nvcc_if_none() {
    if [[ -z ${CUDA_HOME:-} && ! -x /usr/local/cuda/bin/nvcc ]] && ! command -v nvcc >/dev/null; then
        CUDA_HOME=$(echo "$VIRTUAL_ENV"/lib/python3*/site-packages/nvidia/cu13)
        ln -sf libcudart.so.13 "$CUDA_HOME/lib/libcudart.so"
        export CUDA_HOME
    fi
}
