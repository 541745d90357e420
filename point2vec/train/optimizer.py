"""AdamW or Muon with a warm-up and a cosine, or the optimizer and scheduler that the user names."""

from collections import defaultdict
from collections.abc import Callable, Iterable
from dataclasses import dataclass
from itertools import groupby, product
from typing import Any, Literal

import torch
from pytorch_lightning.cli import instantiate_class
from pytorch_lightning.utilities.types import OptimizerLRScheduler
from torch import Tensor, nn
from torch.optim import AdamW, Optimizer
from torch.optim.adamw import adamw
from torch.optim.lr_scheduler import CyclicLR, LRScheduler, OneCycleLR

from point2vec.nn.encoder import Encoder
from point2vec.train.schedule import Plan, learning_rate
from point2vec.utils.errors import UserError, require

ClassChoice = dict[str, Any]  # `class_path` and `init_args`, as LightningCLI parses them
_MUON = {"momentum": 0.95, "uses_muon": True}  # OneCycleLR moves the momentum
_ADAMW = {"beta1": 0.9, "beta2": 0.999, "eps": 1e-8, "amsgrad": False, "maximize": False}
_MOMENTS = "mean", "mean_square"
_NARROWEST = 16  # a narrower matrix reads raw inputs or writes scores, and is better off with AdamW
_ITERATIONS, _POLYNOMIAL = 5, (3.4445, -4.7750, 2.0315)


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
    """Each block of the encoder learns at this share of the rate of the one above it."""
    min_lr: float = 1e-6
    """Rate at the start of the warm-up and the end of the run."""
    warmup_epochs: float | None = None
    """Length of the warm-up. When null, or with a warning when over half the run, a tenth."""
    weight_decay: float = 0.05
    """Decoupled weight decay."""
    decay_vectors: bool = True
    """Also decay biases, norms and tokens."""

    def __post_init__(self) -> None:
        for name in ("lr", "encoder_lr", "min_lr", "warmup_epochs", "weight_decay"):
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
        config, groups = self.config, parameter_groups(encoder, others, self.config)
        if self.optimizer is not None:
            optimizer = _instantiate("optimizer", self.optimizer, groups)
        elif config.name != "adamw":
            for group in groups:
                group["uses_muon"] = config.name == "muon" or group["name"].startswith("encoder")
            optimizer = Muon(groups, config.lr, config.weight_decay)
        else:
            optimizer = AdamW(groups, config.lr, weight_decay=config.weight_decay, fused=fused)
        for group in optimizer.param_groups:
            group["lr"] *= group.pop("share")

        if self.lr_scheduler is not None:
            scheduler = _named_scheduler(self.lr_scheduler, optimizer, plan)
            # As in LightningCLI, but for the two that torch defines by the step.
            interval = "step" if isinstance(scheduler, OneCycleLR | CyclicLR) else "epoch"
        else:
            optimizer.register_load_state_dict_pre_hook(_keep_current_settings)
            if self.optimizer is not None:
                return optimizer
            name = "model.optimizer.warmup_epochs"
            warmup = plan.span(name, config.warmup_epochs, at_most=0.5, otherwise=0.1)
            scheduler = WarmupCosine(optimizer, warmup, plan.total_steps, config.min_lr)
            interval = "step"
        monitor = getattr(scheduler, "monitor", None)
        schedule: Any = {"scheduler": scheduler, "interval": interval, "monitor": monitor}
        return {"optimizer": optimizer, "lr_scheduler": schedule}


def parameter_groups(
    encoder: Encoder, others: list[nn.Parameter], config: OptimizerConfig
) -> list[dict[str, Any]]:
    """Their order never depends on the settings, since a checkpoint's moments follow it."""
    below_top = _layers_below_top(encoder) if config.layer_decay < 1 else {}
    groups: list[dict[str, Any]] = []
    for in_encoder, is_vector in product((False, True), repeat=2):
        of_part = encoder.parameters() if in_encoder else others
        members = [parameter for parameter in of_part if (parameter.ndim == 1) == is_vector]
        for layers, parameters in groupby(members, lambda parameter: below_top.get(parameter, 0)):
            name = ("encoder" if in_encoder else "head") + ("_vectors" if is_vector else "")
            group = {"params": list(parameters), "share": config.layer_decay**layers}
            group["name"] = f"{name}_{len(groups)}" if layers else name  # for LearningRateMonitor
            if in_encoder and config.encoder_lr is not None:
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
        self.warmup, self.total, self.floor = warmup, total, floor
        super().__init__(optimizer)

    def get_lr(self) -> list[Any]:
        place = min(self.last_epoch, self.total), self.warmup, self.total
        return [learning_rate(*place, float(peak), self.floor) for peak in self.base_lrs]

    def state_dict(self) -> dict[str, Any]:
        return {"last_epoch": self.last_epoch}

    def load_state_dict(self, state_dict: dict[str, Any]) -> None:
        self.last_epoch = state_dict["last_epoch"]
        for group, rate in zip(self.optimizer.param_groups, self.get_lr(), strict=True):
            group["lr"] = rate


def _named_scheduler(choice: ClassChoice, optimizer: Optimizer, plan: Plan) -> LRScheduler:
    arguments = dict(choice.get("init_args", {}))
    if "total_steps" in arguments and not (arguments["total_steps"] or arguments.get("epochs")):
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


class Muon(Optimizer):
    """Muon (Jordan et al., 2024) for the hidden matrices, and AdamW for all else.

    Muon steps along the momentum with all its singular values set to about 1, so that rare
    directions learn as fast as common ones. As Liu et al. (2025) do, we scale that step to the size
    of AdamW's, so both share one rate. `torch.optim.Muon` takes nothing but matrices, and works in
    bfloat16, which most CPUs only emulate.
    """

    def __init__(self, groups: Iterable[dict[str, Any]], lr: float, weight_decay: float) -> None:
        super().__init__(groups, {"lr": lr, "weight_decay": weight_decay} | _MUON)

    def step(self, closure: Callable[[], Any] | None = None) -> Any:
        loss = None if closure is None else closure()
        for group in self.param_groups:
            weights = [weight for weight in group["params"] if weight.grad is not None]
            rates = group["lr"], group["weight_decay"]
            hidden = {weight for weight in weights if group["uses_muon"] and _is_hidden(weight)}
            self._step_matrices([x for x in weights if x in hidden], *rates, group["momentum"])
            self._step_others([x for x in weights if x not in hidden], *rates)
        return loss

    @torch.no_grad()
    def _step_others(self, weights: list[Tensor], lr: float, weight_decay: float) -> None:
        states = [self.state[weight] for weight in weights]
        for weight, state in zip(weights, states, strict=True):
            if not state:
                state.update({name: torch.zeros_like(weight) for name in _MOMENTS})
                state["step"] = torch.zeros(())
        gradients = [weight.grad for weight in weights if weight.grad is not None]
        means, squares = ([state[name] for state in states] for name in _MOMENTS)
        steps = [state["step"] for state in states]
        settings: dict[str, Any] = _ADAMW | {"lr": lr, "weight_decay": weight_decay}
        adamw(weights, gradients, means, squares, [], steps, foreach=True, **settings)

    @torch.no_grad()
    def _step_matrices(
        self, matrices: list[Tensor], lr: float, weight_decay: float, momentum: float
    ) -> None:
        by_shape = defaultdict(list)
        for weight in matrices:
            by_shape[weight.flatten(1).shape].append(weight)
        for shape, weights in by_shape.items():
            averaged = [self._averaged(weight, momentum).flatten(1) for weight in weights]
            directions = orthogonalize(torch.stack(averaged))
            steps = [one.reshape(of.shape) for one, of in zip(directions, weights, strict=True)]
            torch._foreach_mul_(weights, 1 - lr * weight_decay)
            torch._foreach_add_(weights, steps, alpha=-lr * 0.2 * max(shape) ** 0.5)

    def _averaged(self, weight: Tensor, momentum: float) -> Tensor:
        """The gradient with Nesterov's momentum."""
        state, gradient = self.state[weight], weight.grad
        assert gradient is not None
        if not state:
            state["momentum"] = torch.zeros_like(weight)
        state["momentum"].lerp_(gradient, 1 - momentum)
        return gradient.lerp(state["momentum"], momentum)


def _is_hidden(weight: Tensor) -> bool:
    return weight.ndim in (2, 4) and min(weight.flatten(1).shape) >= _NARROWEST


def orthogonalize(matrices: Tensor) -> Tensor:
    """Bring the singular values of each of (M, R, C) near to 1, by Newton-Schulz iteration."""
    if matrices.shape[1] > matrices.shape[2]:
        return orthogonalize(matrices.mT).mT
    x = matrices / matrices.norm(dim=(1, 2), keepdim=True).clamp_min(1e-12)
    a, b, c = _POLYNOMIAL
    for _ in range(_ITERATIONS):
        gram = x @ x.mT
        x = torch.baddbmm(x, torch.baddbmm(gram, gram, gram, beta=b, alpha=c), x, beta=a)
    return x
