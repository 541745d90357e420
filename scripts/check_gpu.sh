#!/usr/bin/env bash
# Checks and measures point2vec on this machine's GPUs, offline and on generated data.
# It installs nothing: $PYTHON, the checkout's .venv or python3 must have the dependencies.
set -euo pipefail
root="$(cd "$(dirname "${BASH_SOURCE[0]}")/.." && pwd)"
python=python3
[ -x "$root/.venv/bin/python" ] && python="$root/.venv/bin/python"

export PYTHONPATH="$root:$root/scripts${PYTHONPATH:+:$PYTHONPATH}"
exec "${PYTHON:-$python}" -m gpu_check "$@"
