#!/usr/bin/env bash
# Starts a job under Slurm, one rank per GPU. As it stands: two GB200 nodes of 4 GPUs (TP8).
#
#   sbatch launch/slurm.sbatch                          # fiar check
#   sbatch launch/slurm.sbatch fiar doctor
#   sbatch --nodes 4 --nodelist 'gb[01-04]' launch/slurm.sbatch python my_engine.py
#
# Options before the script's name override those below. The nodes must share an NVLink domain,
# which `fiar doctor` shows. Where Slurm has a block topology, ask for that with --segment.
#
#SBATCH --job-name=fiar
#SBATCH --nodes=2
#SBATCH --ntasks-per-node=4
#SBATCH --cpus-per-task=8
#SBATCH --gres=gpu:4
#SBATCH --time=00:30:00
set -euo pipefail

if [[ -z ${SLURM_JOB_ID:-} ]]; then
  echo "usage: sbatch [OPTION...] $0 [PROGRAM [ARGUMENT...]]" >&2
  exit 2
fi
(($#)) || set -- fiar check

# fiar finds the first node and a port by itself. Values from the submitting shell would mislead it.
unset RANK WORLD_SIZE LOCAL_RANK MASTER_ADDR

# GPUs are not bound to tasks, since each rank maps its peers' memory and must see their GPUs.
# The srun of some Slurm releases does not inherit the cores, and would give a rank only one.
exec srun --kill-on-bad-exit=1 --cpus-per-task="${SLURM_CPUS_PER_TASK:-1}" "$@"
