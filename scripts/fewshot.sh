#!/usr/bin/env bash
# The four few-shot settings, as one table. Run it again to continue a stopped sweep.
#   scripts/fewshot.sh CHECKPOINT DATA_DIR [further arguments of `point2vec fewshot`]
set -euo pipefail
[ $# -ge 2 ] || { sed -n 's/^#   /usage: /p' "$0" >&2; exit 2; }
command -v point2vec > /dev/null || source "$(dirname "$0")/environment.sh" all
log="$(mktemp)"
trap 'rm -f "$log"' EXIT

for way in 5 10; do
    for shot in 10 20; do
        point2vec fewshot "$@" --way "$way" --shot "$shot" | tee -a "$log"
    done
done
echo
grep -- '-shot, ' "$log"
