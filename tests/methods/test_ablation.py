from functools import cache

import pytest
import tiny
import torch
from tiny import close

import interp_icl as icl

HEADS = [(0, 1), (1, 0), (2, 3)]


@cache
def outputs(prompts, index, layer):
    model = icl.load_model(tiny.hf_model("llama"), tokenizer=tiny.tokenizer())  # free of the oracle's hooks
    with torch.no_grad():
        return model.run_with_cache(prompts[index].inputs)[1]["z", layer][0]


def picked(effects):
    return torch.stack([effects.values[head] for head in HEADS])


@pytest.mark.parametrize("positions", ["last", "labels"])
def test_mean_ablation_uses_the_mean_of_the_role(llama, positions):
    prompts, reference = tiny.prompts(llama), tiny.prompts(llama, n=5, shots=3, seed=7)

    def mean(_, layer):
        rows = [outputs(reference, i, layer)[reference[i].select(positions)[0]] for i in range(5)]
        return torch.cat(rows).mean(0)

    effects = icl.ablate_heads(
        llama, prompts, method="mean", positions=positions, reference=reference, heads=HEADS
    )
    close(picked(effects), tiny.plain_effects(llama, prompts, HEADS, prompts.select(positions), value=mean))
    assert effects.values.isnan().all(-1).sum() == 9 and effects.settings["reference"]["n"] == 5


def test_resampling_aligns_by_role_and_demonstration(llama):
    prompts, reference = tiny.prompts(llama, n=3), tiny.prompts(llama, n=2, seed=7)

    def donated(index, layer):
        own, donor = prompts[index], reference[index % 2]
        source = outputs(reference, index % 2, layer)
        values = torch.zeros(own.inputs.shape[1], *source.shape[1:])
        for demo in range(2):
            to, given = (
                ((p.roles == icl.Role.LABEL) & (p.demos == demo))[0].nonzero()[:, 0] for p in (own, donor)
            )
            for back, position in enumerate(to.flip(0)):
                values[position] = source[given[max(0, len(given) - 1 - back)]]
        return values

    effects = icl.ablate_heads(
        llama, prompts, method="resample", positions="labels", reference=reference, heads=HEADS
    )
    close(picked(effects), tiny.plain_effects(llama, prompts, HEADS, prompts.select("labels"), value=donated))


@pytest.mark.parametrize("shared", [False, True])
def test_resampling_a_prompt_from_itself_changes_nothing(llama, shared):
    prompts = tiny.prompts(llama, shared=shared)
    assert icl.ablate_heads(llama, prompts, method="resample", reference=prompts).values.abs().max() < 1e-4


def test_the_default_reference_carries_no_task_and_is_recorded(llama):
    prompts = tiny.prompts(llama)
    effects = icl.ablate_heads(llama, prompts, method="mean")
    close(
        effects.values,
        icl.ablate_heads(llama, prompts, method="mean", reference=prompts.random_labels()).values,
        0,
    )
    assert effects.settings["reference"]["control"] == "random labels"


def test_groups_are_ablated_together(llama):
    prompts = tiny.prompts(llama)
    result = icl.ablate_groups(
        llama, prompts, {"three": HEADS, "all": tiny.all_heads(llama)}, positions="query", method="zero"
    )
    ablated = tiny.plain_logprob(llama, prompts, tiny.setting_heads(HEADS, prompts.select("query")))
    close(result.values[0], ablated - result.baseline)
    close(result.random[1], result.values[1].expand(19, -1))  # twelve random heads of twelve are all of them
    assert result.random[0].std(0).min() > 0


def test_the_curve_is_measured_on_queries_that_did_not_rank(llama):
    prompts = icl.TextTask(icl.TextTask.builtin("antonym").pairs[:6]).prompts(llama, n=12, shots=2)
    effects = icl.ablate_heads(llama, prompts, method="resample")
    curve = icl.ablate_top_heads(llama, prompts, 3, method="resample", effects=effects)
    ranking = [i for i in range(12) if i not in curve.held_out]
    assert not set(prompts.queries[ranking].tolist()) & set(prompts.queries[curve.held_out].tolist())
    assert curve.heads == [
        divmod(int(i), 4) for i in effects.values[..., ranking].mean(-1).flatten().argsort()[:3]
    ]
    close(curve.values[0], effects.values[curve.heads[0]][curve.held_out])
    close(
        curve.values[2],
        icl.ablate_groups(llama, prompts, {"": curve.heads}, method="resample").values[0, curve.held_out],
    )
    close(curve.values, icl.ablate_top_heads(llama, prompts, 3, method="resample").values)
    with pytest.raises(ValueError, match="was made with method"):
        icl.ablate_top_heads(llama, prompts, effects=effects)


def test_the_estimate_is_the_slope_towards_the_ablation(any_model):
    prompts = tiny.prompts(any_model)
    estimate = icl.estimate_heads(any_model, prompts, method="zero", positions="query", check=2, batch_size=3)
    for layer, head in HEADS:
        ends = []
        for scale in (0.99, 1.01):
            with icl.editing(any_model, icl.Edit("z", layer, [head], "query", "scale", scale)):
                ends.append(icl.evaluate(any_model, prompts).values)
        close(estimate.values[layer, head], (ends[0] - ends[1]) / 0.02, 5e-3)
    exact = icl.ablate_heads(any_model, prompts, method="zero", positions="query", heads=estimate.top(2))
    close(estimate.checked, exact.values)
    close(estimate.baseline, exact.baseline)
    assert estimate.estimate and not exact.estimate and "Estimated" in estimate.title()


def test_a_planted_head_is_found():
    source = tiny.hf_model("llama")
    for layer, block in enumerate(source.model.layers):
        kept = block.self_attn.o_proj.weight.data[:, 24:36].clone()
        block.self_attn.o_proj.weight.data.zero_()[:, 24:36] = 5 * kept * (layer == 1)
    model = icl.load_model(source, tokenizer=tiny.tokenizer())
    frame = icl.ablate_heads(model, tiny.prompts(model, n=None), metric="kl").to_frame()
    assert frame.loc[0, ["layer", "head", "significant"]].tolist() == [1, 2, True]
    assert frame["effect"][1:].abs().max() < 1e-5 < frame.loc[0, "low"]


def test_attention_patterns_match_the_cache(llama):
    prompts = tiny.prompts(llama)
    result = icl.attention_patterns(llama, prompts, HEADS, index=2)
    cache = llama.run_with_cache(prompts[2].inputs)[1]
    close(result.patterns, torch.stack([cache["pattern", layer][0, head] for layer, head in HEADS]))
    assert result.tokens == prompts.token_names(2)


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ({"heads": [(3, 0)]}, "Unknown head .* layers 0 to 2"),
        ({"heads": [(0, -1)]}, "Unknown head .* heads 0 to 3"),
        ({"heads": (0, 1)}, "list of"),
        ({"heads": []}, "empty"),
        ({"method": "zeros"}, "Unknown method"),
        ({"positions": "end"}, "Unknown positions"),
        ({"positions": torch.ones(1, 1)}, "position mask"),
        ({"scheme": "other"}, "Unknown scheme"),
        ({"batch_size": 0}, "at least 1"),
    ],
)
def test_bad_arguments(llama, options, message):
    with pytest.raises(ValueError, match=message):
        icl.ablate_heads(llama, tiny.prompts(llama), **options)


def test_bad_references(llama):
    prompts = tiny.prompts(llama)
    with pytest.raises(ValueError, match="uses none"):
        icl.ablate_heads(llama, prompts, method="zero", reference=prompts)
    with pytest.raises(ValueError, match="no label tokens"):
        icl.ablate_heads(llama, prompts, method="mean", positions="labels", reference=prompts.zero_shot())


def test_the_default_is_the_mean_and_pruning_removes(llama):
    prompts = tiny.prompts(llama)
    results = [
        job(llama, prompts)
        for job in (icl.ablate_heads, icl.estimate_heads, icl.ablate_mlps, icl.head_shares)
    ]
    results += [job(llama, prompts, HEADS) for job in (icl.keep_heads, icl.patch_paths)]
    results.append(icl.study_circuit(llama, prompts, 1)["circuit"])
    assert {result.settings["method"] for result in results} == {"mean"}
    assert icl.prune_heads(llama, prompts).settings["method"] == "zero"


def test_prompts_without_demonstrations_are_their_own_reference(llama):
    prompts = icl.free_text_prompts(llama, [[f"Q: {word}", " yes"] for word in ("hot", "cold", "up", "hot")])
    effects = icl.ablate_heads(llama, prompts)
    close(effects.values, icl.ablate_heads(llama, prompts, reference=prompts).values, 0)
    assert "the prompts themselves" in repr(effects)
    assert icl.ablate_heads(llama, prompts, method="resample").values.abs().amax((0, 1)).min() > 1e-3
    with pytest.raises(ValueError, match="single query"):
        icl.ablate_heads(llama, prompts[0])


def test_one_regression_prompt_has_a_reference():
    model = icl.small_model(3)
    assert icl.ablate_heads(model, icl.RegressionTask(dim=3).prompts(model, 1)).values.abs().min() > 0


def test_effects_of_another_function_or_other_weights_are_refused(llama):
    prompts = tiny.prompts(llama)
    first, second = (lambda logits, _, token=token: logits[0, token] for token in (3, 4))
    effects = icl.ablate_heads(llama, prompts, metric=first)
    assert icl.ablate_top_heads(llama, prompts, 1, effects=effects, metric=first).heads
    with pytest.raises(ValueError, match="another metric function"):
        icl.ablate_top_heads(llama, prompts, 1, effects=effects, metric=second)
    source = tiny.hf_model("llama")
    source.model.layers[1].mlp.up_proj.weight.data[5, 7] += 1e-3
    other = icl.load_model(source, tokenizer=tiny.tokenizer())
    with pytest.raises(ValueError, match="other weights"):
        icl.ablate_top_heads(other, prompts, 1, effects=effects, metric=first)


@pytest.mark.pretrained
def test_function_vector_heads_matter_more_than_induction_heads_by_default():
    """Yin and Steinhardt's finding. Zero ablation hides most of it. The heads were ranked elsewhere."""
    model = icl.load_model("openai-community/gpt2")
    prompts = icl.TextTask.builtin("past-tense").prompts(model, 24)
    groups = {
        "induction": [(5, 5), (7, 10), (6, 9), (5, 1), (7, 2), (10, 1)],
        "function vector": [(8, 6), (6, 10), (10, 7), (7, 11), (7, 7), (6, 9)],
    }
    induction, vector = icl.ablate_groups(model, prompts, groups, positions="last", draws=1).values
    assert icl.interval(vector - induction)[1] < -2
