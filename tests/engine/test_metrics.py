import pytest
import tiny
import torch
from tiny import close

import interp_icl as icl
from interp_icl.engine import readouts
from interp_icl.engine.batches import Batch
from interp_icl.models.kernels import frozen_linear


def score(model, prompts, metric):
    return icl.evaluate(model, prompts, metric=metric).values


def test_a_right_first_token_is_not_a_right_answer(llama):
    prompts = icl.text_prompts(llama, [([], "India", "New Delhi"), ([], "India", "New York")])
    scored = readouts.Scored(Batch(prompts, torch.arange(2)), "cpu")
    assert scored.counts.tolist() == [2, 2] and scored.targets[0] == scored.targets[2]
    says_new_york = torch.nn.functional.one_hot(scored.targets[2:].repeat(2), 600).float()[None]
    for block in (600, 64):
        outputs = readouts.Outputs(lambda tokens, columns: says_new_york[:, tokens, columns], 4, 600, block)
        assert readouts._accuracy(outputs, scored).tolist() == [[0, 1]]
        expected = says_new_york[0].log_softmax(-1)[range(4), scored.targets].view(1, 2, 2).sum(-1)
        close(readouts._logprob(outputs, scored), expected)


def test_accuracy_of_the_greedy_continuation(llama):
    tokens = [5, 300, 41]
    for _ in range(2):
        tokens.append(int(llama(torch.tensor([tokens]))[0, -1].argmax()))
    prompts = icl.token_prompts(
        llama, [tokens, [*tokens[:-1], tokens[-1] ^ 1]], [[False] * 3 + [True] * 2] * 2
    )
    assert score(llama, prompts, "accuracy").tolist() == [1, 0]
    close(score(llama, prompts, "prob").log(), tiny.plain_logprob(llama, prompts))


@pytest.mark.parametrize("choices", [["yes", "no"], ["New York", "New Delhi", "no"]])
def test_choices_compare_whole_answers(llama, choices):
    items = [
        ([("a", choices[0])], query, choices[i % 2])
        for i, query in enumerate(["hot", "cold", "big", "x y z"])
    ]
    each = torch.stack(
        [
            tiny.plain_logprob(llama, icl.text_prompts(llama, [(d, q, c) for d, q, _ in items]))
            for c in choices
        ]
    )
    margin = torch.stack(
        [each[i % 2, i] - max(v for j, v in enumerate(each[:, i]) if j != i % 2) for i in range(4)]
    )
    prompts = icl.text_prompts(llama, items, choices=choices)
    close(score(llama, prompts, "logit_diff"), margin)
    close(score(llama, prompts, "label_accuracy"), (margin > 0).float())


def test_kl_is_from_the_model_without_edits(llama):
    prompt = tiny.prompts(llama, n=1)
    hooks = tiny.setting_heads([(1, 2)], prompt.select("all"))(0)
    with torch.no_grad():
        intact, ablated = (
            llama.run_with_hooks(prompt.inputs, fwd_hooks=h)[prompt.scored].log_softmax(-1)
            for h in ([], hooks)
        )
    expected = torch.nn.functional.kl_div(ablated, intact, log_target=True, reduction="sum")[None]
    close(icl.ablate_heads(llama, prompt, metric="kl", method="zero").values[1, 2], expected)
    with icl.editing(llama, icl.Edit("z", 1, [2])):
        close(score(llama, prompt, "kl"), expected)


def test_a_callable_metric(llama):
    prompts = tiny.prompts(llama)

    def own(logits, targets):
        return -torch.nn.functional.cross_entropy(logits, targets, reduction="sum")

    close(icl.ablate_heads(llama, prompts, metric=own).values, icl.ablate_heads(llama, prompts).values)
    with pytest.raises(ValueError, match="one number"):
        score(llama, prompts, lambda logits, targets: logits)
    with pytest.raises(ValueError, match="logprob"):
        score(llama, prompts, "squared_error")


@pytest.mark.parametrize("gelu", [None, "none", "tanh"])
@pytest.mark.parametrize("transposed", [False, True])
def test_the_fast_product_and_its_gradient(gelu, transposed):
    generator = torch.Generator().manual_seed(0)
    x, weight, bias = (
        torch.randn(*shape, generator=generator) / 4 for shape in [(2, 400, 128), (96, 128), (96,)]
    )
    weight = weight.T.contiguous().T if transposed else weight
    expected = x.requires_grad_() @ weight.T + bias
    expected = expected if gelu is None else torch.nn.functional.gelu(expected, approximate=gelu)
    close(frozen_linear(x.detach(), weight, bias, gelu), expected, 1e-5)
    found = frozen_linear(x, weight, bias, gelu)
    close(torch.autograd.grad(found.square().sum(), x), torch.autograd.grad(expected.square().sum(), x), 1e-4)


def cross_entropy(logits, targets):
    return torch.nn.functional.cross_entropy(logits, targets, reduction="sum")


def test_a_loss_ranks_heads_as_logprob_does(llama):
    prompts = tiny.prompts(llama)
    expected = icl.ablate_heads(llama, prompts).top(12)
    for metric in (cross_entropy, icl.Metric(cross_entropy), icl.Metric(cross_entropy, lower_is_better=True)):
        assert icl.ablate_heads(llama, prompts, metric=metric).top(12) == expected
    stated = icl.Metric(cross_entropy, lower_is_better=False)
    assert icl.ablate_heads(llama, prompts, metric=stated).top(12) == expected[::-1]
    assert not icl.evaluate(llama, prompts, metric=lambda logits, _: logits[0, 1]).settings["lower_is_better"]


def test_a_regression_loss_is_known_as_one():
    model = icl.small_model(3)
    prompts = icl.RegressionTask(dim=3).prompts(model, 8)
    for sign in (1, -1):
        found = icl.evaluate(
            model, prompts, metric=lambda y, target, sign=sign: sign * (y[:, 0] - target).abs().sum()
        )
        assert found.settings["lower_is_better"] == (sign > 0)


def test_a_metrics_name_says_nothing_about_it(llama):
    def accuracy_pct(logits, targets):
        return 100 * (logits[0, 1] > logits[0, 2])

    prompts = tiny.prompts(llama, n=30)
    found = icl.evaluate(llama, prompts, metric=accuracy_pct)
    assert 1 < found.interval[0] < found.mean < found.interval[1]
    always = icl.evaluate(llama, prompts, metric=icl.Metric(lambda *_: 1, rate=True))
    assert always.interval == pytest.approx((0.025 ** (1 / 30), 1))
    assert icl.evaluate(llama, prompts, metric=lambda *_: True).interval == always.interval
    with pytest.raises(ValueError, match="said to be a rate, but gave 100"):
        icl.evaluate(llama, prompts, metric=icl.Metric(accuracy_pct, rate=True))


def test_signed_changes_in_accuracy_keep_their_sign_over_training(tmp_path):
    run = icl.train(icl.TrainConfig.preset("concepts", steps=30, checkpoint_every=30), tmp_path)
    prompts = run.config.task.prompts(icl.load_model(run), 256, 10)
    frame = icl.over_checkpoints(
        run, lambda own: icl.ablate_heads(own, prompts, method="zero", metric="accuracy")
    ).to_frame()
    assert (frame["mean"] < 0).any() and (
        (frame["low"] < frame["mean"]) & (frame["mean"] < frame["high"])
    ).all()
    levels = icl.over_checkpoints(run, lambda own: icl.evaluate(own, prompts, metric="accuracy"))
    close(torch.tensor(levels.to_frame()["low"]), icl.interval(levels.values[0] > 0)[0])
