"""Which points `score` counts: those that have a true class, and that a model decided on."""

import warnings
from collections import Counter
from dataclasses import dataclass, field
from pathlib import Path

from point2vec.data.preprocessing import SCENE_SCALE, Preprocessing
from point2vec.formats import ReadOptions
from point2vec.scenes import receipts
from point2vec.scenes.codes import GROUND, NOISE
from point2vec.scenes.labelling import Labelling, Survey, survey
from point2vec.scenes.sorting import temporary_tile
from point2vec.utils.errors import Point2VecWarning, UserError, warn

Pairs = Counter[tuple[int, int]]  # how many points have this true code and this one in the result
_VOXEL_SIZE = 0.5  # as in `fit`
_SORTING = Preprocessing(up_axis="z", scale=SCENE_SCALE * _VOXEL_SIZE, voxel_size=_VOXEL_SIZE)
_LEAST_BACKGROUND = 0.1  # a code that is on most of a tile's floor has this fraction of its points
REASONS = {
    "copied": "which `predict` copied from its input",
    "noise": "which the reference marks as noise. To score them, list the code in --classes",
    "unlabelled": "since the reference is labelled in places only. If it is labelled throughout, "
    "add --fully_labelled",
}


@dataclass
class Selection:
    """The points that are scored, and by reason and code those that are left out."""

    listed_codes: set[int]  # those of --classes
    scored: Pairs = field(default_factory=Counter)
    left_out: dict[str, Counter[int]] = field(default_factory=dict)

    def add(self, result: Path, pairs: Pairs, background: int | None) -> None:
        """`background` is the code that means "no label" in this result's reference."""
        copied_codes, written_codes = receipts.copied_and_written_codes(result)
        for (true, predicted), count in pairs.items():
            is_copied = predicted in copied_codes
            if predicted in written_codes:  # as is noise, which the model also finds by itself
                is_copied = is_copied and true == predicted
            if true == background:
                self._leave_out("unlabelled", true, count)
            elif true in NOISE and true not in self.listed_codes:
                self._leave_out("noise", true, count)
            elif is_copied:
                self._leave_out("copied", predicted, count)
            else:
                self.scored[true, predicted] += count

    def _leave_out(self, reason: str, code: int, count: int) -> None:
        counts = self.left_out.setdefault(reason, Counter())
        counts[code] += count

    def notes(self) -> list[str]:
        lines = []
        for reason, counts in self.left_out.items():
            codes = ", ".join(map(str, sorted(counts)))
            lines.append(
                f"Left out: {counts.total():,} points with the code(s) {codes}, {REASONS[reason]}."
            )
        return lines


def backgrounds(pairs_by_reference: dict[Path, Pairs], options: ReadOptions) -> dict[Path, int]:
    """The code for "no label" of each reference that is labelled in places, by the rule of `fit`.

    The rule needs a sorted tile, so the references whose codes rule it out are not read again.
    """
    candidates = []
    with_ground = []
    for reference, pairs in pairs_by_reference.items():
        counts: Counter[int] = Counter()
        for (true, _), count in pairs.items():
            counts[true] += count
        if counts[0] + counts[1] > _LEAST_BACKGROUND * counts.total():
            candidates.append(reference)
        if counts[GROUND]:
            with_ground.append(reference)
    if not with_ground:  # the codes are not the standard ones
        return {}

    surveys = _surveys(candidates, options)
    if all(tile_survey.background is None for tile_survey in surveys.values()):
        return {}
    if not Labelling.from_surveys(surveys, is_fully_labelled=False).is_standard:
        others = [reference for reference in with_ground if str(reference) not in surveys]
        surveys |= _surveys(others, options)
    labelling = Labelling.from_surveys(surveys, is_fully_labelled=False)
    return {Path(name): code for name, code in labelling.backgrounds.items()}


def _surveys(references: list[Path], options: ReadOptions) -> dict[str, Survey]:
    surveys = {}
    for reference in references:
        try:
            with (
                warnings.catch_warnings(action="ignore", category=Point2VecWarning),  # given before
                temporary_tile(reference, _SORTING, options) as tile,
            ):
                surveys[str(reference)] = survey(tile)
        except UserError as error:
            cause, _, _ = str(error).partition(". ")
            warn(f"{cause}. So it is not checked whether it is labelled in places only.")
    return surveys
