"""AdamW or Muon with a warm-up and a cosine, or the optimizer and scheduler that the user names."""

from dataclasses import dataclass
from itertools import groupby, product
from typing import Any, Literal

from pytorch_lightning.cli import instantiate_class
from pytorch_lightning.utilities.types import OptimizerLRScheduler
from torch import nn
from torch.optim import AdamW, Optimizer
from torch.optim.lr_scheduler import CyclicLR, LRScheduler, OneCycleLR

from point2vec.nn.encoder import Encoder
from point2vec.train.muon import Muon
from point2vec.train.schedule import Plan, learning_rate
from point2vec.utils.errors import UserError, require, warn

ClassChoice = dict[str, Any]  # `class_path` and `init_args`, as LightningCLI parses them


@dataclass(frozen=True)
class OptimizerConfig:
    """The optimizer, with a linear warm-up and a cosine decay."""

    name: Literal["adamw", "muon", "muon_in_encoder"] = "adamw"
    """Muon learns more from a short run, at the same rate. It leaves vectors to AdamW, and
    muon_in_encoder also the heads, which makes a step cheaper."""
    lr: float = 1e-3
    """Peak learning rate."""
    encoder_lr: float | None = None
    """Peak learning rate of the encoder, if it is to differ."""
    layer_decay: float = 1.0
    """Each block of the encoder learns at this fraction of the rate of the one above it."""
    min_lr: float = 1e-6
    """Rate at the start of the warm-up and the end of the run."""
    warmup_epochs: float | None = None
    """Length of the warm-up. When null, or with a warning when over half the run, a tenth."""
    warmup_steps: int | None = None
    """Length of the warm-up in optimizer steps, in place of warmup_epochs. A stream needs this."""
    weight_decay: float = 0.05
    """Decoupled weight decay."""
    decay_vectors: bool = True
    """Also decay biases, norms and tokens."""

    def __post_init__(self) -> None:
        for name in ("lr", "encoder_lr", "min_lr", "warmup_epochs", "warmup_steps", "weight_decay"):
            value = getattr(self, name) or 0
            require(value >= 0, f"model.optimizer.{name} must not be negative.")
        require(0 < self.layer_decay <= 1, "model.optimizer.layer_decay must be in (0, 1].")


@dataclass(frozen=True)
class Optimization:
    """`model.optimizer`, and the classes that `--optimizer` and `--lr_scheduler` name."""

    config: OptimizerConfig
    optimizer: ClassChoice | None = None
    lr_scheduler: ClassChoice | None = None

    def configure(
        self, encoder: Encoder, others: list[nn.Parameter], plan: Plan, fused: bool
    ) -> OptimizerLRScheduler:
        """What `configure_optimizers` returns, for the encoder and the task's other parameters."""
        groups = parameter_groups(encoder, others, self.config)
        optimizer = self._optimizer(groups, fused)
        for group in optimizer.param_groups:
            group["lr"] *= group.pop("lr_factor")

        if self.lr_scheduler is not None:
            scheduler = _named_scheduler(self.lr_scheduler, optimizer, plan)
            # As in LightningCLI, but for the two that torch defines by the step.
            interval = "step" if isinstance(scheduler, OneCycleLR | CyclicLR) else "epoch"
        else:
            optimizer.register_load_state_dict_pre_hook(_keep_current_settings)
            if self.optimizer is not None:
                return optimizer
            warmup = self._warmup_steps(plan)
            scheduler = WarmupCosine(optimizer, warmup, plan.total_steps, self.config.min_lr)
            interval = "step"
        monitor = getattr(scheduler, "monitor", None)
        schedule: Any = {"scheduler": scheduler, "interval": interval, "monitor": monitor}
        return {"optimizer": optimizer, "lr_scheduler": schedule}

    def _optimizer(self, groups: list[dict[str, Any]], fused: bool) -> Optimizer:
        config = self.config
        if self.optimizer is not None:
            return _instantiate("optimizer", self.optimizer, groups)
        if config.name == "adamw":
            return AdamW(groups, config.lr, weight_decay=config.weight_decay, fused=fused)
        for group in groups:
            group["uses_muon"] = config.name == "muon" or group["name"].startswith("encoder")
        return Muon(groups, config.lr, config.weight_decay)

    def _warmup_steps(self, plan: Plan) -> int:
        steps = self.config.warmup_steps
        if steps is None:
            key = "model.optimizer.warmup_epochs"
            return plan.span(key, self.config.warmup_epochs, at_most=0.5, otherwise=0.1)
        if steps > plan.total_steps:
            warn(
                f"model.optimizer.warmup_steps is {steps}, so this run of {plan.total_steps} steps "
                "ends before the rate has reached its peak."
            )
        return steps


def parameter_groups(
    encoder: Encoder, others: list[nn.Parameter], config: OptimizerConfig
) -> list[dict[str, Any]]:
    """Their order never depends on the settings, since a checkpoint's moments follow it."""
    below_top = _layers_below_top(encoder) if config.layer_decay < 1 else {}
    parts = {"head": others, "encoder": list(encoder.parameters())}
    groups: list[dict[str, Any]] = []
    for part, is_vector in product(parts, (False, True)):
        name = f"{part}_vectors" if is_vector else part  # for LearningRateMonitor
        members = [parameter for parameter in parts[part] if (parameter.ndim == 1) == is_vector]
        for layers, parameters in groupby(members, lambda parameter: below_top.get(parameter, 0)):
            group = {"params": list(parameters), "lr_factor": config.layer_decay**layers}
            group["name"] = f"{name}_{len(groups)}" if layers else name
            if part == "encoder" and config.encoder_lr is not None:
                group["lr"] = config.encoder_lr
            if is_vector and not config.decay_vectors:
                group["weight_decay"] = 0.0
            groups.append(group)
    return groups


def _layers_below_top(encoder: Encoder) -> dict[nn.Parameter, int]:
    """The final norm is 0, the last block 1, and what makes tokens and positions is the lowest."""
    layers = dict.fromkeys(encoder.parameters(), len(encoder.blocks) + 1)
    layers |= dict.fromkeys(encoder.transformer.parameters(), 0)
    for below, block in enumerate(reversed(encoder.blocks), start=1):
        layers |= dict.fromkeys(block.parameters(), below)
    return layers


class WarmupCosine(LRScheduler):
    """The rate follows from the step alone, so a resumed run may change any of its settings."""

    def __init__(self, optimizer: Optimizer, warmup: int, total: int, floor: float) -> None:
        self.warmup = warmup
        self.total = total
        self.floor = floor
        super().__init__(optimizer)

    def get_lr(self) -> list[Any]:
        step = min(self.last_epoch, self.total)
        peaks = [float(peak) for peak in self.base_lrs]
        return [learning_rate(step, self.warmup, self.total, peak, self.floor) for peak in peaks]

    def state_dict(self) -> dict[str, Any]:
        return {"last_epoch": self.last_epoch}

    def load_state_dict(self, state_dict: dict[str, Any]) -> None:
        self.last_epoch = state_dict["last_epoch"]
        for group, rate in zip(self.optimizer.param_groups, self.get_lr(), strict=True):
            group["lr"] = rate


def _named_scheduler(choice: ClassChoice, optimizer: Optimizer, plan: Plan) -> LRScheduler:
    arguments = dict(choice.get("init_args", {}))
    has_length = arguments.get("total_steps") or arguments.get("epochs")
    if "total_steps" in arguments and not has_length:
        arguments["total_steps"] = plan.total_steps
    for name in ("max_lr", "base_lr"):  # one number would undo encoder_lr and layer_decay
        if isinstance(arguments.get(name), float) and optimizer.defaults["lr"]:
            factor = arguments[name] / optimizer.defaults["lr"]
            arguments[name] = [factor * group["lr"] for group in optimizer.param_groups]
    scheduler = _instantiate("lr_scheduler", {**choice, "init_args": arguments}, optimizer)
    require(
        not isinstance(scheduler, OneCycleLR) or scheduler.total_steps >= plan.total_steps,
        f"--lr_scheduler: its cycle ends before the run's {plan.total_steps} steps. "
        "Leave total_steps out, and it is computed.",
    )
    return scheduler


def _instantiate(key: str, choice: ClassChoice, first_argument: object) -> Any:
    try:
        return instantiate_class(first_argument, choice)
    except (ValueError, TypeError) as error:
        raise UserError(f"--{key} {choice['class_path']} cannot be used: {error}") from error


def _keep_current_settings(optimizer: Optimizer, state: dict[str, Any]) -> dict[str, Any]:
    """A checkpoint restores the moments; the settings are those of the run that resumes it."""
    return {**state, "param_groups": optimizer.state_dict()["param_groups"]}


def step_was_skipped(optimizer: Optimizer) -> bool:
    """In float16 a fused optimizer is called even after an overflow, and then does nothing."""
    return bool(getattr(optimizer, "found_inf", False))
