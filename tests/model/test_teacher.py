from dataclasses import replace
from pathlib import Path

import pytest
import torch

import point2vec
from point2vec import UserError
from point2vec.model.loading import read_model_file
from tests.support.runs import assert_same_weights, fit

ADAPTED = Path(__file__).parents[1] / "promises/format_4/adapted.ckpt"


def under(prefix, weights):
    return {key.removeprefix(prefix): weights[key] for key in weights if key.startswith(prefix)}


def differ(first, second):
    return any(not torch.equal(first[key], second[key]) for key in first)


def test_a_teacher_of_the_transformer_shares_the_students_tokenizer(pretrained):
    weights = read_model_file(pretrained).weights
    student = point2vec.load(pretrained).encoder
    teacher = point2vec.load(pretrained, teacher=True).encoder
    stored_teacher = under("objective.teacher.average.", weights)
    assert_same_weights(teacher.transformer.state_dict(), stored_teacher)
    assert differ(stored_teacher, student.transformer.state_dict())
    assert_same_weights(teacher.pointnet.state_dict(), student.pointnet.state_dict())


def test_a_teacher_of_the_whole_encoder(tmp_path):
    run = fit(tmp_path, "pretrain byol")
    teacher = point2vec.load(run.last, teacher=True).encoder.state_dict()
    assert_same_weights(teacher, under("objective.teacher.average.", run.weights))
    assert differ(under("pointnet.", teacher), under("encoder.pointnet.", run.weights))


def test_an_adapted_model_of_scenes_takes_the_teachers_head_too():
    weights = read_model_file(ADAPTED).weights
    model = point2vec.load(ADAPTED, teacher=True)
    for part in ("encoder", "head"):
        teacher = under(f"adaptation.{part}.average.", weights)
        assert_same_weights(getattr(model, part).state_dict(), teacher)
        assert differ(teacher, under(f"{part}.", weights))


def with_teachers(path, teachers):
    """The file as another objective would write it. Each teacher is its student plus 1."""
    stored = read_model_file(path)
    weights = {key: value for key, value in stored.weights.items() if key.startswith("encoder.")}
    for teacher, student in teachers.items():
        weights |= {teacher + key: value + 1 for key, value in under(student, weights).items()}
    return replace(stored, weights=weights)


@pytest.mark.parametrize(
    "teachers",
    [
        {"objective.branches.slow.average.": "encoder."},
        {"objective.ema.average.backbone.": "encoder."},
        {"objective.a.average.": "encoder.pointnet.", "objective.b.average.": "encoder.position."},
    ],
)
def test_a_teacher_is_found_under_any_name(pretrained, teachers):
    stored = with_teachers(pretrained, teachers)
    swapped = stored.with_teacher().weights
    for key in under("encoder.", stored.weights):
        key = f"encoder.{key}"
        has_teacher = key.startswith(tuple(teachers.values()))
        assert torch.equal(swapped[key], stored.weights[key] + int(has_teacher))


def test_two_teachers_of_one_student_are_refused(pretrained):
    teachers = {"objective.fast.average.": "encoder.", "objective.slow.average.": "encoder."}
    with pytest.raises(UserError, match=r"several teachers.*fast.*slow"):
        with_teachers(pretrained, teachers).with_teacher()


def test_a_file_without_a_teacher_is_refused(pretrained, classifier, tmp_path):
    point2vec.load(pretrained).save(tmp_path / "export.safetensors")
    for path in (classifier, tmp_path / "export.safetensors"):
        with pytest.raises(UserError, match="has no teacher"):
            point2vec.load(path, teacher=True)
