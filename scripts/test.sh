#!/usr/bin/env bash
# Runs the tests. Arguments go to pytest: -m "not slow" is the quick tier.
set -euo pipefail
source "$(dirname "$0")/environment.sh" dev

cd "$root"
OMP_NUM_THREADS=1 exec pytest --quiet --numprocesses 2 --dist worksteal "$@"
