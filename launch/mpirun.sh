#!/usr/bin/env bash
# Starts a job under Open MPI or MPICH, one rank per GPU. Run it once, on one host.
# Two GB200 nodes of 4 GPUs (TP8):
#
#   launch/mpirun.sh gb01,gb02 4                        # fiar check
#   launch/mpirun.sh gb01,gb02 4 fiar doctor
#   launch/mpirun.sh gb01,gb02 4 python my_engine.py
#
# Every host needs fiar and mpi4py at the same path. There is no MASTER_ADDR to set.
#
# MPIRUN  the launcher to use (default: mpirun)
set -euo pipefail

refuse() {
  echo "$1" >&2
  echo "usage: $0 HOST[,HOST...] GPUS_PER_HOST [PROGRAM [ARGUMENT...]]" >&2
  exit 2
}

[[ ${1:-} =~ ^[^-,\ ][^,\ ]*(,[^,\ ]+)*$ ]] || refuse "Give the hosts, with commas between them."
[[ ${2:-} =~ ^[1-9][0-9]*$ ]] || refuse "Give the number of GPUs per host, such as 4."
IFS=, read -ra hosts <<<"$1"
gpus_per_host=$2
shift 2
(($#)) || set -- fiar check

mpirun=${MPIRUN:-mpirun}
version=$("$mpirun" --version 2>&1) || refuse "Cannot run $mpirun. Install MPI, or set MPIRUN."
slots=$(IFS=,; echo "${hosts[*]/%/:$gpus_per_host}")
ranks=$((${#hosts[@]} * gpus_per_host))

if [[ $version == *"Open MPI"* || $version == *OpenRTE* ]]; then
  # Open MPI passes on only the variables that it is told to.
  exported=()
  for name in $(compgen -e); do
    case $name in
      PATH | LD_LIBRARY_PATH | PYTHONPATH | CXX | CUDA_HOME) exported+=(-x "$name") ;;
      MASTER_ADDR | MASTER_PORT) exported+=(-x "$name") ;;
      FIAR_* | FLASHINFER_* | GLOO_* | MPI4PY_* | NCCL_* | TORCH_*) exported+=(-x "$name") ;;
    esac
  done
  # Unbound, or a rank's compiler and helper threads would all share one core.
  exec "$mpirun" -n "$ranks" --host "$slots" --bind-to none "${exported[@]}" "$@"
fi
exec "$mpirun" -n "$ranks" -hosts "$slots" "$@"
