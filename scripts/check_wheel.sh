#!/usr/bin/env bash
# Installs the built wheel, without extras, into a new environment, and uses it from elsewhere.
set -euo pipefail
source "$(dirname "$0")/environment.sh" dev
work="$(mktemp -d)"
trap 'rm -rf "$work"' EXIT

python -m build --outdir "$work/dist" "$root" > "$work/build.log"
python "$root/scripts/write_shapes.py" "$work/shapes"
python -m venv "$work/venv"
cd "$work"
export PATH="$work/venv/bin:$PATH" POINT2VEC_CACHE="$work/cache"
python -m pip install --quiet --no-compile --constraint "$root/constraints.txt" dist/*.whl

point2vec fit -c demo --data.data_dir generated:8 --data.probes '[]' --trainer.max_steps 3
checkpoint="$(echo runs/*/checkpoints/last.ckpt)"
point2vec probe "$checkpoint" generated:8
point2vec embed "$checkpoint" shapes -o embeddings.npz
point2vec visualize "$checkpoint" shapes -o features.png
for missing in "visualize $checkpoint shapes -o features.html" "export $checkpoint -o model.onnx"; do
    point2vec $missing 2> message.txt && exit 1
    grep 'pip install' message.txt
done
