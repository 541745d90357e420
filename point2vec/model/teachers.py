"""Finds the EMA teacher among stored weights.

The objective that owns the teacher may be a user's class, which a file must not make us import.
So a teacher is recognised by its keys and shapes alone, which are those of its student.
"""

from collections.abc import Mapping
from pathlib import Path

from torch import Tensor

from point2vec.utils.errors import require

_TEACHER_MODULE = ".average."  # where `objectives.teacher.Teacher` keeps its copy of the student


def teacher_weights(weights: Mapping[str, Tensor], path: Path) -> dict[str, Tensor]:
    """The teacher's weights under their students' keys, for those parts that have a teacher."""
    teachers = {prefix: _shapes(weights, prefix) for prefix in _teacher_prefixes(weights)}

    def copy_of(student: str) -> dict[str, Tensor]:
        shapes = _shapes(weights, student)
        matches = [prefix for prefix in teachers if teachers[prefix] == shapes]
        require(
            len(matches) <= 1,
            f"{path}: has several teachers of its {student.rstrip('.')}, and it is not clear "
            f"which one is meant: {', '.join(prefix.rstrip('.') for prefix in matches)}.",
        )
        if not matches:
            return {}
        (teacher,) = matches
        return {student + key: weights[teacher + key] for key in shapes}

    replacements = copy_of("encoder.")
    if not replacements:
        for child in _children(weights, "encoder."):
            replacements |= copy_of(child)
    require(
        replacements,
        f"{path}: has no teacher of its encoder. Only the checkpoints of methods that train with "
        "one have it, such as point2vec, data2vec and byol. Exports and fine-tuned models do not. "
        "Leave out --teacher (teacher=True in Python).",
    )
    return replacements | copy_of("head.")


def _teacher_prefixes(weights: Mapping[str, Tensor]) -> list[str]:
    """Each teacher, and each module in one: a teacher may hold an encoder beside a projector."""
    prefixes = set()
    for key in weights:
        if _TEACHER_MODULE not in key or key.startswith(("encoder.", "head.")):
            continue
        end = key.index(_TEACHER_MODULE) + len(_TEACHER_MODULE)
        while end:
            prefixes.add(key[:end])
            end = key.find(".", end) + 1
    return sorted(prefixes)


def _children(weights: Mapping[str, Tensor], parent: str) -> list[str]:
    """The prefixes of the modules directly under the prefix `parent`."""
    prefixes = set()
    for key in _shapes(weights, parent):
        child, dot, _ = key.partition(".")
        if dot:
            prefixes.add(f"{parent}{child}.")
    return sorted(prefixes)


def _shapes(weights: Mapping[str, Tensor], prefix: str) -> dict[str, tuple[int, ...]]:
    shapes = {}
    for key, weight in weights.items():
        if key.startswith(prefix):
            shapes[key.removeprefix(prefix)] = tuple(weight.shape)
    return shapes
