"""A falling loss proves nothing: pretraining must beat the same encoder untrained."""

import json

import pytest

from tests.support.runs import Run, cli


@pytest.mark.slow
def test_pretraining_beats_the_untrained_encoder(workdir):
    flags = "--data.data_dir", "generated:60", "--data.probes", "[]", "--trainer.max_steps", 500
    cli("fit", "-c", "demo", *flags, "--trainer.accelerator", "cpu", "--trainer.devices", 1)
    cli("probe", Run.only("runs").last, "generated:60", "--json", "probe.json", "--device", "cpu")
    results = json.loads((workdir / "probe.json").read_text())
    # All three, since the standardised probe alone still gains when the teacher is broken.
    least = {"svm": 0.12, "svm_standardised": 0.05, "knn": 0.07}
    gains = {name: results["trained"][name] - results["untrained"][name] for name in least}
    assert all(gains[name] >= least[name] for name in least), gains
