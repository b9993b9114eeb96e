"""A GPU against the CPU."""

import everything
import pytest
import torch

import interp_icl as icl

pytestmark = pytest.mark.skipif(not torch.cuda.is_available(), reason="needs a GPU")


def test_analyses_agree_with_the_cpu(tmp_path, runs_folder):
    found, expected = everything.analyses(tmp_path, "cuda"), everything.analyses(runs_folder)
    torch.testing.assert_close(found, expected, atol=1e-3, rtol=1e-3, equal_nan=True)


@pytest.mark.parametrize("dtype", ["float32", "bfloat16"])
def test_every_check_passes(model_folder, dtype):
    assert not any(icl.check_model(model_folder, device="cuda", dtype=dtype).problems.values())


def test_training_agrees_with_the_cpu(tmp_path):
    config = everything.SMALL.changed(precision="float32")
    found, expected = (icl.train(config, tmp_path / d, device=d).curve().error for d in ("cuda", "cpu"))
    torch.testing.assert_close(found, expected, atol=1e-2, rtol=0)
