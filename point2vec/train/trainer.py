"""Lightning's Trainer, with defaults that follow the hardware, and what we ask of any Trainer."""

import logging
import warnings
from collections.abc import Callable
from functools import partial
from typing import Any

import pytorch_lightning as pl
import torch
from pytorch_lightning import Callback, LightningModule
from pytorch_lightning.accelerators import CUDAAccelerator
from pytorch_lightning.strategies import DDPStrategy, SingleDeviceStrategy
from pytorch_lightning.utilities.exceptions import MisconfigurationException
from torch import Tensor, nn
from torch.nn.parallel import DistributedDataParallel
from torch.utils._pytree import tree_map_only

from point2vec.utils.cpu import share_cpu
from point2vec.utils.errors import UserError, require

DEFAULTS: dict[str, Any] = {
    "default_root_dir": "runs",
    "num_sanity_val_steps": 0,  # the data has been checked in full by then
    "log_every_n_steps": 10,
    "enable_model_summary": False,
}
_PRECISIONS = ("32", "32-true", "bf16", "bf16-mixed", "16", "16-mixed")
# Lightning's warnings that do not apply here, each with the reason.
_IRRELEVANT_TO_TASKS = {
    r".*module\(s\) in eval mode at the start": "the teacher is meant to be",
    r".*overridden `on_before_batch_transfer` in `LightningModule` but": "ours is meant to run",
    r".*Total length of `list` across ranks is zero": "data without a val split is not validated",
}
_IRRELEVANT = {
    r".*does not have many workers": "a batch is one copy from a memory map",
    r".*is smaller than the logging interval": "log rows count steps across epochs",
    r".*resuming from a checkpoint that ended before the epoch": "the sampler does resume",
    r".*`isinstance\(treespec, LeafSpec\)` is deprecated": "Lightning's own use of torch",
    r".*it is recommended to use `Trainer\(devices=1": "our evaluation counts each cloud once",
}


class Trainer(pl.Trainer):
    def __init__(
        self,
        *,
        precision: str | int | None = None,
        sync_batchnorm: bool | None = None,
        use_distributed_sampler: bool = False,
        **kwargs: Any,
    ) -> None:
        """Lightning's trainer.

        Args:
            precision: 32-true, bf16-mixed or 16-mixed. By default bf16-mixed on a GPU that has
                it, 16-mixed on an older one, and 32-true elsewhere.
            sync_batchnorm: Share BatchNorm statistics between devices. By default on with GPUs.
            use_distributed_sampler: Must stay false: the data is already divided between ranks.
        """
        accelerator = kwargs.get("accelerator", "auto")
        may_use = accelerator in ("auto", "gpu", "cuda") or isinstance(accelerator, CUDAAccelerator)
        on_cuda = may_use and CUDAAccelerator.is_available()
        if accelerator == "auto" and not on_cuda:
            kwargs["accelerator"] = "cpu"  # not Apple's GPU, for which we have no kernels
        require(on_cuda or not sync_batchnorm, "trainer.sync_batchnorm needs GPUs; leave it unset.")
        require(
            not use_distributed_sampler,
            "trainer.use_distributed_sampler must be false: the data is already divided.",
        )
        require(
            not kwargs.get("overfit_batches"),
            "trainer.overfit_batches is not supported. Point --data.data_dir at a few files.",
        )
        for name in ("accumulate_grad_batches", "check_val_every_n_epoch", "val_check_interval"):
            value = kwargs.get(name)
            require(value is None or value > 0, f"trainer.{name} must be positive.")
        chosen: Any = precision or _best_precision(on_cuda)
        require(
            str(chosen) in _PRECISIONS,
            f"trainer.precision is {precision}; use 32-true, bf16-mixed or 16-mixed.",
        )
        if on_cuda and not str(chosen).startswith("32"):
            torch.set_float32_matmul_precision("high")  # TF32 for what autocast leaves in float32
        try:
            super().__init__(
                precision=None if chosen == "32-true" else chosen,  # leaves room for a plugin
                sync_batchnorm=on_cuda if sync_batchnorm is None else sync_batchnorm,
                use_distributed_sampler=False,
                **kwargs,
            )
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
        forks = any(word in str(kwargs.get("strategy")) for word in ("spawn", "fork", "notebook"))
        require(
            isinstance(strategy, SingleDeviceStrategy | DDPStrategy) and not forks,
            "trainer.strategy must be auto or ddp.",
        )


def _best_precision(on_cuda: bool) -> str:
    if not on_cuda:
        return "32-true"
    return "bf16-mixed" if torch.cuda.is_bf16_supported(including_emulation=False) else "16-mixed"


def prepare_for_task(trainer: pl.Trainer) -> None:
    """What a task needs under any Trainer."""
    precision = trainer.precision
    require(
        precision in ("32-true", "bf16-mixed", "16-mixed"),
        f"The precision is {precision}, but geometry needs 32-true, bf16-mixed or 16-mixed.",
    )
    share_cpu(trainer.num_devices)
    _build_ddp_on_the_steps_stream(trainer)
    for pattern in _IRRELEVANT_TO_TASKS:
        warnings.filterwarnings("ignore", pattern)


def quieten_lightning() -> None:
    for name in ("pytorch_lightning", "lightning_fabric"):
        logging.getLogger(name).setLevel(logging.WARNING)  # banners and advertisements
    for pattern in _IRRELEVANT:
        warnings.filterwarnings("ignore", pattern)


def compiled(forward: Callable[..., Any], cuda_graphs: bool = False) -> Callable[..., Any]:
    """Compile a training step `forward(module, *inputs)`, perhaps to replay as CUDA graphs."""
    from torch._functorch import config  # slow to import

    # Lightning leaves autocast before the backward pass; the compiler would assume otherwise.
    settings: Any = config
    settings.backward_pass_autocast = "off"
    # The step traces as one graph. DDP cuts that at its buckets, and SyncBatchNorm may break it.
    if not cuda_graphs:
        return torch.compile(forward, dynamic=False)
    return _replayable(torch.compile(forward, dynamic=False, mode="reduce-overhead"))


def _replayable(forward: Callable[..., Any]) -> Callable[..., Any]:
    """A replay overwrites the last one's memory, so move out of it whatever must live longer."""

    def step(module: nn.Module, *inputs: Any) -> Any:
        _copy_gradients(module)  # they outlive a call when they accumulate
        torch.compiler.cudagraph_mark_step_begin()
        return tree_map_only(Tensor, Tensor.clone, forward(module, *inputs))

    return step


def _copy_gradients(module: nn.Module) -> None:
    gradients = {weight: weight.grad for weight in module.parameters() if weight.grad is not None}
    if gradients:
        copies = torch._foreach_mul(list(gradients.values()), 1)  # all in a few kernels
        for weight, copy in zip(gradients, copies, strict=True):
            weight.grad = copy


# These use Lightning's private names. The training tests cover each of them.


def callbacks_of(trainer: pl.Trainer) -> list[Callback]:
    return getattr(trainer, "callbacks", [])


def checkpoint_of(trainer: pl.Trainer) -> dict[str, Any]:
    """What `trainer.save_checkpoint` would write, optimizer state included. It reads no file."""
    return trainer._checkpoint_connector.dump_checkpoint(weights_only=False)


def disable_sigterm_broadcast(trainer: pl.Trainer) -> None:
    """Lightning's own check waits for the GPU before every batch, and ours replaces it."""
    loop: Any = trainer.fit_loop.epoch_loop
    loop._broadcast_sigterm_tensor = lambda: None


def _build_ddp_on_the_steps_stream(trainer: pl.Trainer) -> None:
    """Lightning builds DDP on a side stream, which only capturing DDP in a CUDA graph needs.

    DDP keeps the gradient accumulators that it makes there. Each backward pass would then have to
    join two streams for every parameter, and torch would warn of it.
    """
    strategy: Any = trainer.strategy
    if getattr(type(strategy), "_setup_model", None) is DDPStrategy._setup_model:  # not a user's
        strategy._setup_model = partial(_wrapped_in_ddp, strategy)


def _wrapped_in_ddp(strategy: DDPStrategy, model: LightningModule) -> DistributedDataParallel:
    devices = strategy.determine_ddp_device_ids()
    return DistributedDataParallel(model, device_ids=devices, **strategy._ddp_kwargs)
