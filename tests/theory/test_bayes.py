import math
import re
from dataclasses import replace

import pytest
import tiny
import torch

import interp_icl as icl
from interp_icl.methods.probes.targets import exact_bayes
from interp_icl.theory.bayes.bandit_prompts import bandit_prompts
from interp_icl.theory.bayes.digits import digit_prompts


def concepts(n=64, shots=8, layout="paired", **changes):
    task = icl.RegressionTask("concepts", **{"dim": 3, "pool": 4, "noise": 0.1} | changes)
    model = icl.small_model(3, layers=1, classes=2 * task.label_pairs, layout=layout)
    return model, task.prompts(model, n, shots)


def test_posterior_and_kl_match_a_loop():
    model, prompts = concepts(shots=3, label_pairs=2)
    rules = {
        int(k): (w, int(pair))
        for k, w, pair in zip(*(prompts.parameters[key] for key in ("task", "w", "pair")), strict=True)
    }

    def chance(k, x, y):
        right = 2 * rules[k][1] + int(x @ rules[k][0] > 0)
        return 0.9 if y == right else 0.1 if y == right ^ 1 else 0

    kl = icl.bayes_kl(model, prompts)["model"]
    for p in range(6):
        xs, ys = prompts.xs[p], prompts.ys[p].tolist()
        weights = torch.tensor([math.prod(chance(k, xs[t], ys[t]) for t in range(3)) for k in range(4)])
        weights = weights / weights.sum()
        tiny.close(exact_bayes(prompts).posterior[p, 3], weights, 1e-6)
        exact = weights @ torch.tensor([[chance(k, xs[3], y) for y in range(4)] for k in range(4)])
        predicted = model(prompts.inputs[p : p + 1])[0, -1].detach().softmax(0)
        tiny.close(kl[3, p], torch.xlogy(exact, exact / predicted).sum(), 1e-5)


@pytest.mark.parametrize("layout", ["paired", "merged"])
def test_exact_regret_stays_under_the_bound_and_reaches_it(layout):
    regret = icl.bayes_regret(*concepts(shots=60, layout=layout))
    assert (regret["exact averaging"] <= math.log(4) + 1e-9).all()
    assert regret["exact averaging"][-1].mean() == pytest.approx(math.log(4), abs=0.05)
    assert regret["ignoring the examples"][-1].mean() > 3 * math.log(4)


def test_labels_flip_at_the_noise_rate():
    _, prompts = concepts(n=2000)
    assert (prompts.ys != prompts.noiseless).double().mean() == pytest.approx(0.1, abs=0.01)


def test_wrong_labels_mislead_only_a_prior_with_flipped_concepts():
    plain = icl.wrong_labels(*concepts(n=400, shots=32, label_pairs=4))["exact accuracy"].mean(1)
    both = icl.wrong_labels(*concepts(n=400, shots=32, label_pairs=4, pool=8, mirrored=True))
    assert plain.tolist() == [1] * 5
    assert both["exact accuracy"].mean(1).tolist() == pytest.approx([1, 1, 0.5, 0, 0], abs=0.08)


def test_wrong_labels_score_the_model_and_the_exact_predictor_by_any_metric():
    model, prompts = concepts(n=16, noise=0.2)
    result = icl.wrong_labels(model, prompts, [0], metric="logprob")
    truth = prompts.noiseless[:, -1:]
    clean = replace(prompts.origin, examples=replace(prompts.origin.examples, ys=prompts.noiseless)).build()
    logprobs = model(clean.inputs)[:, -1].detach().log_softmax(1)
    tiny.close(result["model's logprob"][0], logprobs.gather(1, truth)[:, 0])
    tiny.close(result["exact logprob"][0], exact_bayes(clean).predictive[:, -1].gather(1, truth)[:, 0].log())
    assert not result.rates and result.base == "model's logprob"
    with pytest.raises(ValueError, match="cannot score the exact predictor"):
        icl.wrong_labels(model, prompts, metric="kl")


def test_labels_that_the_exact_predictor_rules_out_leave_a_metric_finite():
    result = icl.wrong_labels(*concepts(label_pairs=4), metric=lambda outputs, targets: outputs.mean())
    assert result.values.isfinite().all()


def test_training_moves_toward_the_exact_predictor(tmp_path):
    config = icl.TrainConfig.preset("concepts", shots=6, task={"pool": 4})
    result = icl.pretraining_error(tmp_path, config, depths=[2], steps=[2, 600], n=128)
    assert result["depth 2"][1].mean() < 0.5 * result["ignoring the examples"][1].mean()
    assert result["depth 2"][1].mean() < result["depth 2"][0].mean()
    report = icl.study_regret(icl.load_model(tmp_path / "2-600"), n=512)
    assert report["posterior"].scores[-1] > report["posterior"].scores[0] + 0.08


def test_least_squares_reaches_its_plateau():
    model = icl.small_model(4, layers=1)
    result = icl.regression_regret(model, icl.RegressionTask(dim=4).prompts(model, 4000, 8))
    assert result["least squares"].mean(1)[[3, 8]].tolist() == pytest.approx([2.5, 2.5], abs=0.12)
    assert result["plateau of least squares"][0, 0] == 2.5
    assert result["zero"][-1].mean() == pytest.approx(9, abs=0.4)


def test_series_losses_are_those_of_each_values_tokens(llama):
    series = torch.tensor([[0.5, -1.25, 10.0], [0.07, 0.0, 0.3]])
    prompts, _ = digit_prompts(llama, series, 2)
    assert "".join(prompts.origin.target_names(prompts, 0)).replace(" ", "") == "50,-125,1000,"
    result = icl.series_regret(llama, {"mine": series})
    for count in (1, 2, 3):
        shorter, _ = digit_prompts(llama, series[:, :count], 2)
        tiny.close(result["mine"][count - 1], -tiny.plain_logprob(llama, shorter))
    assert result.lines == ["mine", "mine, i.i.d."]


def long_llama():
    return icl.load_model(tiny.hf_model("llama", max_position_embeddings=1024), tokenizer=tiny.tokenizer())


def test_the_bandit_takes_a_metric():
    llama = long_llama()
    result = icl.informative_bandit(llama, n=2, shots=[0, 1], metric="logprob")
    prompts = bandit_prompts(llama, 2, 1, 0, hint=False, informative=True).prompts
    expected = torch.stack([tiny.plain_logprob(llama, prompts.first(shots)) for shots in (0, 1)])
    tiny.close(result["model, no hint"], expected)
    assert result.labels[1] == "logprob" and not result.rates and "exact posterior" not in result.lines


def test_the_bandit_is_solved_only_through_the_informative_arm():
    llama = long_llama()
    assert icl.informative_bandit(llama, n=2, shots=[0, 1]).values.shape == (4, 2, 2)
    bandits = bandit_prompts(llama, 200, 2, 0, hint=True, informative=True)
    for item, exact in zip(bandits.prompts.origin.items, bandits.exact[2], strict=True):
        rows = [(dict(re.findall(r"arm (\d+): (\d+)", x)), y) for x, y in item.demonstrations]
        query = dict(re.findall(r"arm (\d+): (\d+)", item.query))
        left = [arm for arm in query if all(rewards[arm] == best for rewards, best in rows)]
        assert item.answer not in query and all(max(r, key=lambda a: int(r[a])) == y for r, y in rows)
        assert exact == pytest.approx(sum(query[arm] == item.answer for arm in left) / len(left))
    assert bandits.exact.mean(1).tolist() == pytest.approx([0.2, 1, 1], abs=0.04)
    assert bandit_prompts(llama, 200, 2, 0, hint=True, informative=False).exact.mean() < 0.03


@pytest.mark.parametrize(
    ("keys", "dim", "limit"), [("sphere", 2, 2.240), ("sphere", 3, 3.195), ("gaussian", 2, 1)]
)
def test_kernel_ridge_constant(keys, dim, limit):
    result = icl.kernel_ridge_attention(dim, keys=keys, lengths=[20, 800], n=6).values[:, -1].mean(1)
    assert result[1] == pytest.approx(limit, abs=1e-3) and result[0] == pytest.approx(limit, rel=0.06)
    curved = icl.kernel_ridge_attention(dim, keys=keys, values="quadratic", lengths=[800], n=2)
    assert result[2] < 0.15 and curved["share left unexplained"].mean() > 0.25
