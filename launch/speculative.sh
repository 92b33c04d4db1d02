#!/usr/bin/env bash
# Starts this host's share of the speculative decoding example. Run the same line on every host.
#
#   launch/speculative.sh gb01,gb02 4                        # TP8 on two GB200 nodes
#   launch/speculative.sh 127.0.0.1 8 --max-workspace 2MiB   # one host; ranks may share a GPU
set -euo pipefail

if (($# < 2)); then
  echo "usage: $0 HOST[,HOST...] GPUS_PER_HOST [--requests N] [--max-workspace SIZE]" >&2
  exit 2
fi
root=$(cd "$(dirname "$0")/.." && pwd)
export PYTHONPATH=$root${PYTHONPATH:+:$PYTHONPATH}
exec "$root/launch/torchrun.sh" "$1" "$2" python3 -m examples.speculative "${@:3}"
