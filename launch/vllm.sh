#!/usr/bin/env bash
# Starts this host's share of a vLLM server with fiar's plugin. Run the same line on every host;
# the first one serves the API. Two GB200 nodes of 4 GPUs:
#
#   launch/vllm.sh gb01,gb02 4 /models/target                         # TP8
#   launch/vllm.sh gb01,gb02 4 /models/target /models/drafter         # TP8, with a drafter
#   launch/vllm.sh gb01,gb02 4 /models/target mtp -dp 2               # two replicas of TP4
#
# DRAFTER is a model, or mtp or dspark for one in the target's checkpoint. Further arguments go to
# `vllm serve`. The GPUs that their data and pipeline parallelism leave are tensor-parallel.
# docs/vllm.md has the FIAR_ variables, which must be the same on every host.
#
# SPECULATIVE_TOKENS  tokens drafted in each step (default: 3)
# NODE_RANK           this host's position in the list, from 0, if the list does not call it by name
# MASTER_PORT         a free port on the first host (default: 29501)
set -euo pipefail

refuse() {
  echo "$1" >&2
  echo "usage: $0 HOST[,HOST...] GPUS_PER_HOST MODEL [DRAFTER] [ARGUMENT...]" >&2
  exit 2
}

[[ ${1:-} =~ ^[^-,\ ][^,\ ]*(,[^,\ ]+)*$ ]] || refuse "Give the hosts, with commas between them."
[[ ${2:-} =~ ^[1-9][0-9]*$ ]] || refuse "Give the number of GPUs per host, such as 4."
[[ ${3:-} == [^-]* ]] || refuse "Give the model."
IFS=, read -ra hosts <<<"$1"
gpus_per_host=$2 model=$3 drafter=
shift 3
if [[ ${1:-} == [^-]* ]]; then
  drafter=$1
  shift
fi

gpus=$((${#hosts[@]} * gpus_per_host)) replicas=1 stages=1 further=("$@")
for index in "${!further[@]}"; do
  flag=${further[index]%%=*} size=${further[index + 1]:-}
  [[ ${further[index]} != *=* ]] || size=${further[index]#*=}
  case ${flag//_/-} in
    -dp | --data-parallel-size) replicas=$size ;;
    -pp | --pipeline-parallel-size) stages=$size ;;
  esac
done
if ! [[ $replicas =~ ^[1-9][0-9]*$ && $stages =~ ^[1-9][0-9]*$ ]] || ((gpus % (replicas * stages))); then
  refuse "$gpus GPUs do not divide into $replicas replicas of $stages pipeline stages."
fi

node_rank=${NODE_RANK:-}
((${#hosts[@]} > 1)) || node_rank=0
own_name=$(uname -n)
for index in "${!hosts[@]}"; do
  if [[ -z $node_rank && ${hosts[index]%%.*} == "${own_name%%.*}" ]]; then
    node_rank=$index
  fi
done
[[ -n $node_rank ]] || refuse "This host, $own_name, is not in the list. Set NODE_RANK."

arguments=(
  --tensor-parallel-size $((gpus / replicas / stages)) --distributed-executor-backend mp
  --nnodes "${#hosts[@]}" --node-rank "$node_rank"
  --master-addr "${hosts[0]}" --master-port "${MASTER_PORT:-29501}"
)
[[ -z $drafter ]] || arguments+=(--speculative-config.num_speculative_tokens "${SPECULATIVE_TOKENS:-3}")
case $drafter in
  "") ;;
  mtp | dspark) arguments+=(--speculative-config.method "$drafter") ;;
  *) arguments+=(--speculative-config.model "$drafter") ;;
esac
[[ $node_rank == 0 ]] || arguments+=(--headless)

export FIAR_VLLM=${FIAR_VLLM:-1} # fiar compare sets it
# Where this list is set, vLLM skips any other plugin without a word.
[[ -z ${VLLM_PLUGINS+set} ]] || export VLLM_PLUGINS=$VLLM_PLUGINS,fiar
exec vllm serve "$model" "${arguments[@]}" "$@"
