#!/usr/bin/env bash
# Installs fiar into .venv, then checks and times 8 ranks of fused all-reduce + RMSNorm at width 7168.
# Arguments go to `fiar check`.
set -euo pipefail
# shellcheck source=scripts/common.sh
source "$(dirname "$0")/common.sh"

enter_environment .venv python3 --editable .
exec fiar check --nproc 8 --hidden 7168 "$@"
