#!/usr/bin/env bash
# Pretrains a small model on generated shapes, probes it, and draws what it has learnt.
set -euo pipefail
source "$(dirname "$0")/environment.sh" all

mkdir -p runs
folder="$(mktemp -d runs/demo-XXXX)"
point2vec fit -c demo --trainer.default_root_dir "$folder" "$@"
checkpoint="$(echo "$folder"/*/checkpoints/last.ckpt)"
point2vec probe "$checkpoint" generated
python "$root/scripts/write_shapes.py" "$folder/shapes"
point2vec visualize "$checkpoint" "$folder/shapes" -o "$folder/features.png"
echo "Checkpoint: $checkpoint"
