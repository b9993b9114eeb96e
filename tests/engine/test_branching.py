import pytest
import tiny
import torch

import interp_icl as icl
from interp_icl.engine.branching import _joined, score_versions
from interp_icl.engine.readouts import EACH_LOGPROB
from interp_icl.engine.runner import Engine


def test_branches_score_as_they_do_alone(any_model):
    prompts = tiny.prompts(any_model, shots=3)
    versions = [prompts.first(count) for count in range(4)]
    joined, _ = _joined(versions)
    assert joined.lengths.sum() < 0.7 * sum(own.lengths.sum() for own in versions)
    found = Engine(any_model).score(joined, [], EACH_LOGPROB)[0].sum(1)
    tiny.close(found, sum(tiny.plain_logprob(any_model, own) for own in versions), 1e-3)


@pytest.mark.parametrize("classes", [0, 2])
def test_each_version_gets_its_own_score(classes):
    model = icl.small_model(3, classes=classes, positions=16)
    prompts = icl.RegressionTask("concepts", dim=3, pool=4).prompts(model, 32, 4)
    versions = [prompts.first(count) for count in (0, 2, 4)]
    expected = [icl.evaluate(model, own, metric="accuracy" if classes else None).values for own in versions]
    tiny.close(score_versions(Engine(model), versions), torch.stack(expected))


def test_a_model_that_ignores_masks_runs_each_version_alone():
    model = tiny.model("bloom")
    assert score_versions(Engine(model), [tiny.prompts(model).first(k) for k in (1, 2)]).shape == (2, 4)
