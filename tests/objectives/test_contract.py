"""What every objective promises. tests/distributed adds two processes."""

import pytest

import point2vec
from point2vec.objectives import OBJECTIVES as REGISTERED
from tests.support.runs import Run, assert_same_weights, cli, fit, spy, tiny
from tests.support.tasks import OBJECTIVES, task_and_batch


def test_every_objective_is_under_contract():
    covered = {
        task_and_batch(*settings)[0].config.objective.name for settings in OBJECTIVES.values()
    }
    assert covered == set(REGISTERED.built_in)


@pytest.mark.parametrize("settings", OBJECTIVES.values(), ids=OBJECTIVES)
@pytest.mark.slow
def test_it_resumes_exactly_and_its_checkpoint_fine_tunes(tmp_path, settings):
    whole = fit(tmp_path / "whole", *settings)
    with pytest.raises(SystemExit):
        cli(*tiny(tmp_path / "stopped", *settings, *spy("Signal", step=3)))
    resumed = fit(
        tmp_path / "resumed", *settings, "--ckpt_path", Run.only(tmp_path / "stopped").last
    )
    assert_same_weights(resumed.weights, whole.weights)

    flags = "--model.pretrained_ckpt_path", whole.last, "--model.frozen_epochs", "all"
    tuned = fit(tmp_path / "tuned", "finetune", *flags)
    before, after = (point2vec.load(run.last).encoder for run in (whole, tuned))
    assert_same_weights(before.transformer.state_dict(), after.transformer.state_dict())
    assert not before.position.fc1.weight.equal(after.position.fc1.weight)
