#!/usr/bin/env bash
# Installs the package into a new environment, and uses it from outside the checkout: first the
# wheel without extras, and then from a git URL, with the `las` extra.
set -euo pipefail
source "$(dirname "$0")/environment.sh" dev
work="$(mktemp -d)"
trap 'rm -rf "$work"' EXIT

python -m build --outdir "$work/dist" "$root" > "$work/build.log"
python "$root/scripts/write_shapes.py" "$work/shapes"
python "$root/scripts/write_scenes.py" "$work/tiles" --side 30
python -m venv "$work/venv"
cd "$work"
export PATH="$work/venv/bin:$PATH" POINT2VEC_CACHE="$work/cache" HF_HUB_OFFLINE=1
# pip compiles nothing here, so the first command must keep what it compiles for the others.
unset PYTHONPATH PYTHONDONTWRITEBYTECODE

install() {
    python -m pip install --quiet --no-compile --constraint "$root/constraints.txt" "$@"
}
needs_extra() {
    point2vec "${@:2}" 2> message.txt && exit 1
    grep -F "[$1]" message.txt
}

install dist/*.whl
point2vec fit -c demo --data.data_dir procedural --data.probes '[]' --trainer.max_steps 3
point2vec probe point2vec-base generated:4 -o classifier.safetensors
point2vec visualize runs/*/checkpoints/last.ckpt shapes -o features.png
needs_extra html visualize point2vec-small shapes -o features.html
needs_extra onnx export classifier.safetensors -o model.onnx
needs_extra las inspect tiles/test/tile_5.laz
needs_extra hub inspect hf://owner/repo/model.safetensors

python -m pip uninstall --quiet --yes point2vec
git init --quiet repository  # of the files as they are now, committed or not
tar -xf dist/*.tar.gz -C repository --strip-components 1
git -C repository add --all
git -C repository -c user.name=check -c user.email=check@localhost commit --quiet -m Check
install "git+file://$work/repository"
install "point2vec[las]"  # apart, since pip 23 refuses "name[extra] @" before a file URL
point2vec predict classifier.safetensors shapes/chair
point2vec predict point2vec-airborne tiles/test/tile_5.laz -o airborne.laz
point2vec score airborne.laz tiles/test/tile_5.laz
point2vec fit -c segment_scenes --data.data_dir tiles --trainer.max_steps 3 \
    --data.classes '{ground: [2], building: [6]}'
point2vec predict runs/*-segment_scenes/checkpoints/last.ckpt tiles/test/tile_5.laz -o classified.laz
test -s classified.laz
