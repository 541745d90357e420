#!/usr/bin/env bash
# From nothing to the paper's table. Run it again to go on from where it stopped. See --help.
set -euo pipefail
source "$(dirname "$0")/environment.sh" all
exec python "$root/scripts/paper.py" "$@"
