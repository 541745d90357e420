"""The ways in which `fit` can run its step, and which of them has won."""

from collections.abc import Iterable

from measuring.figures import Figure

MODES = {
    "eager": {},
    "compiled": {"model.compile": "true"},
    "CUDA graphs": {"model.compile": "true", "model.cuda_graphs": "true"},
}
CLOUDS_A_SECOND = "clouds a second"


def speeds_of_modes(figures: Iterable[Figure]) -> dict[str, float]:
    """Clouds a second, for each mode that has run."""
    speeds = {}
    for name, value in figures:
        mode, _, quantity = name.partition(": ")
        if mode in MODES and quantity == CLOUDS_A_SECOND:
            speeds[mode] = value
    return speeds


def describe_winner(speeds: dict[str, float]) -> str:
    mode = max(speeds, key=speeds.__getitem__)
    flags = [f"--{key} {value}" for key, value in MODES[mode].items()]
    advice = f"Give `fit` {' '.join(flags)}" if flags else "It needs no flags."
    return f"The fastest step: {mode}. {advice}"
