# Sourced by the other scripts: makes or reuses .venv with the tested versions, and activates it.
# Its argument names the extras to install.
root="$(cd "$(dirname "${BASH_SOURCE[0]}")/.." && pwd)"
installed="$root/.venv/installed"
wanted="$(cat "$root/pyproject.toml" "$root/constraints.txt" | cksum) $root"

[ -x "$root/.venv/bin/python" ] || "${PYTHON:-python3}" -m venv "$root/.venv"
export PATH="$root/.venv/bin:$PATH"
if ! grep -qxF -e "$wanted" "$installed-$1" "$installed-dev" 2>/dev/null; then  # dev has them all
    echo "Installing point2vec into $root/.venv" >&2
    python -m pip install --quiet --constraint "$root/constraints.txt" --editable "$root[$1]"
    echo "$wanted" > "$installed-$1"
fi
