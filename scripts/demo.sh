#!/usr/bin/env bash
# Installs fiar into .venv, then checks and times the fused all-reduce + RMSNorm on 8 ranks.
# Arguments go to `fiar check`.
set -euo pipefail
# shellcheck source=scripts/common.sh
source "$(dirname "$0")/common.sh"

enter_environment .venv python3 --editable .
exec fiar check --nproc 8 --hidden 7168 "$@"
