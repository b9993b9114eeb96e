import pytest
import torch
import torch.nn.functional as F

from interp_icl.models.kernels import linear


@pytest.mark.parametrize("transposed", [False, True])
@pytest.mark.parametrize("trained", [(0, 1, 2), (0,), (1,)])
def test_products_and_gradients_equal_torchs_own(transposed, trained, monkeypatch):
    monkeypatch.setattr("interp_icl.models.kernels._USES_ONEDNN", torch.backends.mkldnn.is_available())
    generator = torch.Generator().manual_seed(0)
    x, weight, bias, slope = (
        torch.randn(shape, generator=generator)
        for shape in ((7, 100, 128), (1024, 128), (1024,), (7, 100, 1024))
    )
    inputs = [x, weight.T.contiguous().T if transposed else weight, bias]
    leaves = [inputs[index].requires_grad_() for index in trained]
    found, expected = ((y := f(*inputs), *torch.autograd.grad(y, leaves, slope)) for f in (linear, F.linear))
    torch.testing.assert_close(found, expected, atol=1e-3, rtol=1e-4)
