"""Runs what a page of the manual shows: its Python examples, and its shell commands."""

import importlib.util
import re
import shlex
import subprocess
import sys
from pathlib import Path

from tests.support.runs import REPOSITORY

PAGES = [*REPOSITORY.glob("*.md"), *sorted(REPOSITORY.glob("docs/*.md"))]

# Bash runs a page's script, and hands each command of ours to this process, which has its imports.
_PRELUDE = """
set -euo pipefail
point2vec() { echo "${*@Q}"; read -r; }
python() { if [ "$1" = -m ]; then "${@:2}"; else point2vec "$@"; fi; }
torchrun() { while [ "$1" != -m ]; do shift; done; python "$@"; }
sbatch() { point2vec fit "${@:2}"; }
"""
# They install, or are whole checks of their own. test_docs.py sees that the files they name exist.
_OTHER_PROGRAMS = ("#", "source ", "pip ", "micromamba ", "/tmp/", "pytest ", "bash ", "scripts/")


def run_examples(page, monkeypatch, name="example"):
    """As a module with a file, since the command line reads a config's help from its source."""
    file, text = Path(f"{name}.py").resolve(), (REPOSITORY / page).read_text()
    file.write_text("".join(re.findall(r"```python\n(.*?)```", text, re.DOTALL)))
    spec = importlib.util.spec_from_file_location(name, file)
    module = importlib.util.module_from_spec(spec)
    monkeypatch.setitem(sys.modules, name, module)
    spec.loader.exec_module(module)
    return module


def script_of(page):
    """Its bash blocks, the prompts of its consoles, and table cells that begin with a command."""
    text = (REPOSITORY / page).read_text().replace("\\\n", "")
    found = re.findall(
        r"(?s:```bash\n(.*?)```)|^\$ (.*)|\| `(point2vec \w+ [-A-Z].*?)`", text, re.M
    )
    lines = [line for groups in found for line in "".join(groups).splitlines()]
    return "\n".join(line for line in lines if line and not line.startswith(_OTHER_PROGRAMS))


def run_commands(page, run, **placeholders):
    """Call `run` with the arguments of each command in turn, and return what it returned."""
    script, results = script_of(page), []
    for name, value in placeholders.items():
        script = re.sub(rf"\b{name}\b(\.\.\.)?", str(value), script)
    pipes = {"stdin": subprocess.PIPE, "stdout": subprocess.PIPE, "text": True, "bufsize": 1}
    with subprocess.Popen(["bash", "-c", _PRELUDE + script], **pipes) as bash:
        for line in bash.stdout:
            results.append(run(*shlex.split(line)))
            bash.stdin.write("\n")
    assert bash.returncode == 0
    return results
