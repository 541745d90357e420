"""Lightning's Trainer with defaults that follow the hardware, and what we refuse of Lightning."""

import logging
import re
import warnings
from collections.abc import Iterator, Mapping
from contextlib import ExitStack, contextmanager, suppress
from typing import Any

import pytorch_lightning as pl
import torch
from pytorch_lightning import Callback
from pytorch_lightning.accelerators import CUDAAccelerator
from pytorch_lightning.strategies import DDPStrategy, DeepSpeedStrategy, SingleDeviceStrategy
from pytorch_lightning.utilities.exceptions import MisconfigurationException

from point2vec.train.lightning_private import build_ddp_on_the_steps_stream
from point2vec.utils.cpu import share_cpu
from point2vec.utils.errors import UserError, require

DEFAULTS: dict[str, Any] = {
    "default_root_dir": "runs",
    "num_sanity_val_steps": 0,  # the data has been checked in full by then
    "log_every_n_steps": 10,
    "enable_model_summary": False,
    "overfit_batches": 0,
}
_PRECISIONS = ("32", "32-true", "bf16", "bf16-mixed", "16", "16-mixed")
_SHARDS = "shards the weights, while the teacher and our checkpoints need them whole on each rank"
# By a pattern of the strategy's name or class.
_REFUSED_STRATEGIES = {
    "deepspeed|fsdp|model_?parallel": _SHARDS,
    "spawn|fork|notebook": "trains in other processes than the one that saves and reports the run",
    "xla|tpu": "is for TPUs, for which sampling and neighbour search have no kernels",
}
# Lightning's warnings that do not apply here, each with the reason.
_IRRELEVANT_TO_TASKS = {
    r".*module\(s\) in eval mode at the start": "the teacher is meant to be",
    r".*overridden `\w+` in `LightningModule` but have passed": "ours is meant to run",
    r".*Total length of `list` across ranks is zero": "data without a val split is not validated",
    r".*You defined a `validation_step` but have no": "validation is optional",
}
_IRRELEVANT = {
    r".*does not have many workers": "a batch is one copy from a memory map",
    r".*is smaller than the logging interval": "log rows count steps across epochs",
    r".*resuming from a checkpoint that ended before the epoch": "`fit` says what is repeated",
    r".*`isinstance\(treespec, LeafSpec\)` is deprecated": "Lightning's own use of torch",
    r".*it is recommended to use `Trainer\(devices=1": "our evaluation counts each cloud once",
}
_BANNERS = re.compile(
    r"[GTH]PU available|.*Tip:|Using .*Precision|You are using a CUDA device|LOCAL_RANK"
    r"|Initializing distributed|-+\ndistributed_backend|Seed set|\[rank: \d+\] Seed set"
    r"|Restor(ing|ed) .*states|`Trainer.fit` stopped|`Trainer\(\w+=1(\.0)?\)` was configured"
    r"|SLURM auto-requeueing|The following callbacks returned"
)
_BANNER_LOGS = (
    "pytorch_lightning.utilities.rank_zero",
    "pytorch_lightning.accelerators.cuda",
    "pytorch_lightning.trainer.connectors.signal_connector",
    "lightning_fabric.utilities.distributed",
    "lightning_fabric.utilities.rank_zero",
    "lightning_fabric.utilities.seed",
)


def require_supported(arguments: Mapping[str, Any]) -> None:
    """All that we refuse of the Trainer's arguments. It needs no data, so a run fails at once."""
    strategy = arguments.get("strategy")
    if isinstance(strategy, Mapping):  # a class with its arguments
        start_method = strategy.get("init_args", {}).get("start_method", "")
        strategy = f"{strategy.get('class_path')} {start_method}".strip()
    if isinstance(strategy, str):
        for pattern, reason in _REFUSED_STRATEGIES.items():
            require(
                not re.search(pattern, strategy, re.IGNORECASE),
                f"trainer.strategy must be auto or ddp: {strategy} {reason}.",
            )
    precision = arguments.get("precision")
    require(
        precision is None or str(precision) in _PRECISIONS,
        f"trainer.precision is {precision}; use 32-true, bf16-mixed or 16-mixed. Sampling and "
        "neighbour search need float32 coordinates.",
    )
    for name in ("accumulate_grad_batches", "check_val_every_n_epoch", "val_check_interval"):
        value = arguments.get(name)
        require(value is None or value > 0, f"trainer.{name} must be positive.")


class Trainer(pl.Trainer):
    def __init__(
        self,
        *,
        precision: str | int | None = None,
        sync_batchnorm: bool | None = None,
        **kwargs: Any,
    ) -> None:
        """Lightning's trainer.

        Args:
            precision: 32-true, bf16-mixed or 16-mixed. By default bf16-mixed on a GPU that has
                it, 16-mixed on an older one, and 32-true elsewhere.
            sync_batchnorm: Share BatchNorm statistics between devices. By default on with GPUs.
        """
        require_supported(kwargs | {"precision": precision})
        accelerator = kwargs.get("accelerator", "auto")
        on_cuda = _uses_cuda(accelerator)
        if accelerator == "auto" and not on_cuda:
            kwargs["accelerator"] = "cpu"  # not Apple's GPU, for which we have no kernels
        require(on_cuda or not sync_batchnorm, "trainer.sync_batchnorm needs GPUs; leave it unset.")
        if sync_batchnorm is None:
            sync_batchnorm = on_cuda

        chosen: Any = precision or _best_precision(on_cuda)
        if on_cuda and not str(chosen).startswith("32"):
            torch.set_float32_matmul_precision("high")  # TF32 for what autocast leaves in float32
        if chosen == "32-true":
            chosen = None  # leaves room for a precision plugin
        try:
            super().__init__(precision=chosen, sync_batchnorm=sync_batchnorm, **kwargs)
            strategy = self.strategy
            if isinstance(strategy, DDPStrategy) and strategy.cluster_environment:
                strategy.cluster_environment.validate_settings(self.num_devices, self.num_nodes)
        except (MisconfigurationException, ValueError, TypeError) as error:
            raise UserError(f"The trainer settings cannot be used: {error}") from error
        require(
            self.world_size == self.num_devices * self.num_nodes,
            f"The launcher started {self.world_size} process(es) for {self.num_nodes} node(s) of "
            f"{self.num_devices} device(s). Under SLURM, --ntasks-per-node must equal "
            "--trainer.devices.",
        )
        _require_whole_weights(self)


def _uses_cuda(accelerator: object) -> bool:
    may_use = accelerator in ("auto", "gpu", "cuda") or isinstance(accelerator, CUDAAccelerator)
    return may_use and CUDAAccelerator.is_available()


def _best_precision(on_cuda: bool) -> str:
    if not on_cuda:
        return "32-true"
    has_bf16 = torch.cuda.is_bf16_supported(including_emulation=False)
    return "bf16-mixed" if has_bf16 else "16-mixed"


@contextmanager
def in_float32(device: torch.device) -> Iterator[None]:
    """Without autocast and TF32, as a loaded model computes."""
    with ExitStack() as stack:
        stack.enter_context(torch.autocast(device.type, enabled=False))
        # torch refuses to answer if the user has chosen for each backend. That choice then holds.
        with suppress(RuntimeError):
            precision = torch.get_float32_matmul_precision()
            if precision != "highest":
                stack.callback(torch.set_float32_matmul_precision, precision)
                torch.set_float32_matmul_precision("highest")
        yield


def _require_whole_weights(trainer: pl.Trainer) -> None:
    """For a strategy that is given as an object, or is a user's own class."""
    strategy = trainer.strategy
    is_plain = isinstance(strategy, SingleDeviceStrategy | DDPStrategy)
    require(
        is_plain and not isinstance(strategy, DeepSpeedStrategy),
        f"The strategy must be auto or ddp: {type(strategy).__name__} {_SHARDS}.",
    )


def prepare_for_task(trainer: pl.Trainer) -> None:
    """What a task needs under any Trainer."""
    require(
        trainer.precision in _PRECISIONS,
        f"The precision is {trainer.precision}, but geometry needs 32-true, bf16-mixed or "
        "16-mixed.",
    )
    _require_whole_weights(trainer)
    share_cpu(trainer.num_devices)
    build_ddp_on_the_steps_stream(trainer)
    for pattern in _IRRELEVANT_TO_TASKS:
        warnings.filterwarnings("ignore", pattern)


def quieten_lightning() -> None:
    """Drop its banners. What a user asks for, such as a profiler's report, is still logged."""
    for name in _BANNER_LOGS:
        logging.getLogger(name).addFilter(_is_no_banner)
    for pattern in _IRRELEVANT:
        warnings.filterwarnings("ignore", pattern)


def _is_no_banner(record: logging.LogRecord) -> bool:
    return not _BANNERS.match(record.getMessage())


def callbacks_of(trainer: pl.Trainer) -> list[Callback]:
    """Lightning leaves this attribute undeclared."""
    return getattr(trainer, "callbacks", [])
