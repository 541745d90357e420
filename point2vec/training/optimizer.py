"""AdamW, with rates that follow from the step alone, so that there is no scheduler to restore."""

from dataclasses import dataclass
from itertools import product
from typing import Any

from torch import nn
from torch.optim import AdamW, Optimizer

from point2vec.errors import require
from point2vec.training.schedule import Plan, learning_rate


@dataclass(frozen=True)
class OptimizerConfig:
    """AdamW, with a linear warm-up and a cosine decay."""

    lr: float = 1e-3
    """Peak learning rate."""
    encoder_lr: float | None = None
    """Peak learning rate of the encoder, if it is to differ."""
    min_lr: float = 1e-6
    """Rate at the start of the warm-up and the end of the run."""
    warmup_epochs: float | None = None
    """Length of the warm-up. When null or over half the run, a tenth of the run."""
    weight_decay: float = 0.05
    """AdamW's weight decay."""
    decay_vectors: bool = True
    """Also decay biases, norms and tokens."""

    def __post_init__(self) -> None:
        for name in ("lr", "encoder_lr", "min_lr", "warmup_epochs", "weight_decay"):
            value = getattr(self, name) or 0
            require(value >= 0, f"model.optimizer.{name} must not be negative.")


def make_optimizer(task: nn.Module, config: OptimizerConfig, fused: bool) -> AdamW:
    groups = []
    for in_encoder, is_vector in product((False, True), repeat=2):
        parameters = [
            parameter
            for name, parameter in task.named_parameters()
            if name.startswith("encoder.") == in_encoder
            and (parameter.ndim == 1) == is_vector
            and ".teacher." not in name
        ]
        own_rate = in_encoder and config.encoder_lr is not None
        decayed = config.decay_vectors or not is_vector
        groups.append(
            {
                "params": parameters,
                "peak_lr": config.encoder_lr if own_rate else config.lr,
                "weight_decay": config.weight_decay if decayed else 0.0,
            }
        )
    optimizer = AdamW(groups, fused=fused)
    optimizer.register_load_state_dict_pre_hook(_keep_current_settings)
    return optimizer


def _keep_current_settings(optimizer: Optimizer, state: dict[str, Any]) -> dict[str, Any]:
    """A checkpoint restores the moments; the settings are those of the run that resumes it."""
    return {**state, "param_groups": optimizer.state_dict()["param_groups"]}


def set_learning_rates(
    optimizer: Optimizer, config: OptimizerConfig, plan: Plan, step: int
) -> None:
    warmup = plan.span(config.warmup_epochs, at_most=0.5, otherwise=0.1)
    for group in optimizer.param_groups:
        group["lr"] = learning_rate(step, warmup, plan.total_steps, group["peak_lr"], config.min_lr)


def step_was_skipped(optimizer: Optimizer) -> bool:
    """In float16 a fused optimizer is called even after an overflow, and then does nothing."""
    return bool(getattr(optimizer, "found_inf", False))
