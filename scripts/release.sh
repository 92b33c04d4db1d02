#!/usr/bin/env bash
# Everything that .ci/run leaves out. Run both before a release. Slurm and the two hosts need root.
#
#   scripts/release.sh [installs] [tests] [oldest-vllm]   # by default all three
set -euo pipefail
# shellcheck source=scripts/common.sh
source "$(dirname "$0")/common.sh"

stages=${*:-installs tests oldest-vllm}
for stage in $stages; do
    case $stage in
    installs | tests | oldest-vllm) ;;
    *) echo "usage: $0 [installs] [tests] [oldest-vllm]" >&2 && exit 2 ;;
    esac
done

cross=g++-aarch64-linux-gnu
[[ $(uname -m) == x86_64 ]] || cross=g++-x86-64-linux-gnu
apt_install g++ git openmpi-bin "$cross" qemu-user slurmctld slurmd slurm-client munge

for stage in $stages; do
    case $stage in
    installs)
        scripts/demo.sh
        scripts/test-install.sh git
        for extra in "" flashinfer mpi plot vllm; do
            scripts/test-install.sh wheel "$extra"
        done
        ;;
    tests) scripts/test.sh -m release ;;
    oldest-vllm)
        (
            enter_oldest_vllm_environment
            run_tests -m "extended or release" "${VERSION_DEPENDENT_TESTS[@]}"
            run_tests -m "" tests/tools/plan
        )
        ;;
    esac
    echo "OK: $stage"
done
