#!/usr/bin/env bash
# Starts this host's share of a job under torchrun. Run the same line on every host.
# Two GB200 nodes of 4 GPUs (TP8):
#
#   launch/torchrun.sh gb01,gb02 4                      # fiar check
#   launch/torchrun.sh gb01,gb02 4 fiar doctor
#   launch/torchrun.sh gb01,gb02 4 python my_engine.py
#
# NODE_RANK    this host's position in the list, from 0, if the list does not call it by its name
# MASTER_PORT  a free port on the first host (default: 29500)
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

# Fixed positions keep the ranks in the order of the list from run to run.
node_rank=${NODE_RANK:-}
((${#hosts[@]} > 1)) || node_rank=0
own_name=$(uname -n)
for index in "${!hosts[@]}"; do
  if [[ -z $node_rank && ${hosts[index]%%.*} == "${own_name%%.*}" ]]; then
    node_rank=$index
  fi
done
[[ -n $node_rank ]] || refuse "This host, $own_name, is not in the list. Set NODE_RANK."

exec torchrun --nnodes "${#hosts[@]}" --node-rank "$node_rank" --nproc-per-node "$gpus_per_host" \
  --master-addr "${hosts[0]}" --master-port "${MASTER_PORT:-29500}" --no-python -- "$@"
