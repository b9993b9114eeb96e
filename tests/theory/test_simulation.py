from itertools import pairwise

import pytest
import torch
from tiny import close

import interp_icl as icl


def problem(widths, n=8):
    generator = torch.Generator().manual_seed(0)
    xs, ys = (torch.randn(n, widths[i], generator=generator, dtype=torch.float64) for i in (0, -1))
    draw = [torch.randn(b, a, generator=generator, dtype=torch.float64) for a, b in pairwise(widths)]
    return xs, ys.abs(), [weight * 0.5 + 0.2 for weight in draw]


def sgd(xs, ys, weights, steps, activation=torch.nn.ReLU, clip=None):
    linears = [torch.nn.Linear(*weight.T.shape, bias=False, dtype=torch.float64) for weight in weights]
    network = torch.nn.Sequential(*(part for linear in linears for part in (linear, activation())))
    for linear, weight in zip(linears, weights, strict=True):
        linear.weight.data = weight.clone()
    optimizer = torch.optim.SGD(network.parameters(), 0.1)
    for _ in range(steps):
        optimizer.zero_grad()
        ((network(xs) - ys).square().sum(1).mean() / 2).backward()
        optimizer.step()
        for linear in linears if clip else ():
            linear.weight.data.clamp_(-clip, clip)
    return network, [linear.weight.detach() for linear in linears]


@pytest.mark.parametrize("widths", [(3, 4, 2), (3, 4, 4, 2), (3, 4, 5, 4, 2)])
@pytest.mark.parametrize("clip", [None, 0.6])
def test_relu_networks_match_sgd(widths, clip, tmp_path):
    xs, ys, weights = problem(widths)
    result = icl.simulate_gd(xs, ys, weights, lr=0.1, steps=5, queries=xs[:2] + 1, clip=clip)
    network, expected = sgd(xs, ys, weights, 5, clip=clip)
    for simulated, right, start in zip(result.weights, expected, weights, strict=True):
        close(simulated, right, 1e-8)
        assert (right - start).abs().max() > 0.01
    close(result.predictions, network(xs[:2] + 1).detach(), 1e-8)
    result.save(tmp_path)
    assert icl.load_result(tmp_path).errors.max() < 1e-8 and result.plot()


def test_the_sigmoid_error_falls_with_the_segments():
    xs, ys, weights = problem((3, 4, 4, 2))
    runs = [
        icl.simulate_gd(xs, ys, weights, steps=5, activation="sigmoid", segments=m) for m in (20, 80, 320)
    ]
    right = sgd(xs, ys, weights, 5, torch.nn.Sigmoid)[1]
    errors = [max((a - b).abs().max() for a, b in zip(run.weights, right, strict=True)) for run in runs]
    assert errors[0] > 5 * errors[1] > 25 * errors[2] and errors[2] < 5e-5
    assert icl.sum_of_relus(torch.sigmoid, 10, 20).error == pytest.approx(0.0116, rel=0.02)


def test_gradient_rows_are_in_the_cache_and_hooks_are_live():
    xs, ys, weights = problem((3, 4, 2))
    model = icl.DescentTransformer((3, 4, 2), 8, steps=2)
    tokens = model.tokens(xs, ys, weights)
    output, cache = model.run_with_cache(tokens)
    z = (xs @ weights[0].T).requires_grad_()
    [slope] = torch.autograd.grad(((z.relu() @ weights[1].T).relu() - ys).square().sum() / 2, z)
    close(cache["blocks.5.hook_out"][:, model.rows["s1"]], slope, 1e-8)
    copies = output[:, model.rows["W1"]]
    close(copies, copies[:1].expand_as(copies), 1e-12)
    blind = [(f"blocks.{i}.hook_out", lambda t, hook: t.index_fill(1, model.rows["s1"], 0)) for i in (5, 13)]
    close(model.run_with_hooks(tokens, fwd_hooks=blind)[0, model.rows["W1"]], weights[0], 0)
    assert len(model.blocks) == 2 * (2 * 2 + 4)


def test_refusals():
    xs, ys, weights = problem((3, 4, 2))
    with pytest.raises(ValueError, match="outside the approximated range"):
        icl.simulate_gd(100 * xs, ys, weights, activation="sigmoid")
    with pytest.raises(ValueError, match="raise kink"):
        icl.simulate_gd(xs, ys, weights, kink=1e-12)
    with pytest.raises(ValueError, match="Lower kink"):
        icl.simulate_gd(1e-9 * xs, ys, weights)
    with pytest.raises(ValueError, match="do not fit together"):
        icl.simulate_gd(xs, ys, weights[::-1])
    with pytest.raises(ValueError, match="NaN"):
        icl.simulate_gd(xs * torch.nan, ys, weights)
