"""What the fork server loads once, so that the processes of each test need not."""

import contextlib
import gc
import importlib
import io

from tests.support.runs import cli

for name in ("gpu_check.warm", "tests.support.scripts"):
    importlib.import_module(name)
for config in ("pretrain", "finetune"):  # their parsers are kept
    with contextlib.suppress(SystemExit), contextlib.redirect_stdout(io.StringIO()):
        cli("fit", "-c", config, "--print_config")
gc.freeze()
