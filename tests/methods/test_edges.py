"""Edge scores, circuits and the search, held to a plain model in which every reader has its own input."""

import random
import re
import sys
from functools import cache
from pathlib import Path
from unittest import mock

import architectures
import pytest
import tiny
import torch
from hypothesis import given
from hypothesis import strategies as st
from tiny import close
from transformer_lens.tools.analysis.attribution_patching import EdgeAttributionConfig, attribution_patch

import interp_icl as icl
from interp_icl.engine.plain import scored_logits

with mock.patch.object(sys, "path", [str(Path(__file__).parents[2] / "benchmarks"), *sys.path]):
    from plain_edges import PlainEdges, kl, logit_diff, logprob, squared_error

LANGUAGE_MODELS = ["gpt2", "neox", "llama", "qwen3", "mistral"]
SMALL_MODELS = {
    "softmax": {},
    "no norm": {"norm": False, "layout": "separate", "positions": 16},
    "no MLP": {"mlp": 0, "layout": "separate", "scheme": "prefix"},
    "linear": {"attention": "linear", "norm": False, "mlp": 0, "layout": "merged", "scheme": "context"},
    "summed": {"attention": "linear", "summed": True},
    "relu": {"attention": "relu", "scheme": "invicl"},
    "uneven heads": {"heads": (4, 1), "head_width": (3, 5)},
    "classes": {"classes": 3},
}
CONSTRUCTIONS = {
    "descent": lambda: icl.descent_model(3, 3, 0.4, gamma=0.1),
    "preprocessing": lambda: icl.preprocessing_model(3, 2, 0.2),
}
MODELS = [*LANGUAGE_MODELS, *SMALL_MODELS, *CONSTRUCTIONS]
METRICS = {"logprob": logprob, "logit_diff": logit_diff, "squared_error": squared_error}
STEPS = 3

plain = cache(PlainEdges)


def small_model(**shape):
    """With biases and norms away from their first values, which would hide their loss."""
    model = icl.small_model(3, **({"width": 8, "layers": 2, "heads": 2} | shape))
    generator = torch.Generator().manual_seed(0)
    for weight in model.original_model.parameters():
        weight.data += 0.2 * torch.randn(weight.shape, generator=generator)
    return model


def regression(model, n=4, shots=4, queries=1, seed=0):
    generator = torch.Generator().manual_seed(seed)
    reader = model.original_model.reader
    xs = torch.randn(n, shots + queries, reader.dim, generator=generator)
    ys = (xs @ torch.randn(n, reader.dim, 1, generator=generator))[..., 0]
    labels = ys.abs().long() % reader.classes if reader.classes else ys
    return icl.regression_prompts(model, xs, labels, queries=queries)


@cache
def case(name):
    """A model, prompts, and their reference. Texts differ in length, and some answers have several tokens."""
    if name in LANGUAGE_MODELS:
        model = tiny.model(name)
        prompts = tiny.prompts(model, n=5)
        assert prompts.most_scored > 1 and len(prompts.lengths.unique()) > 1
    else:
        model = CONSTRUCTIONS[name]() if name in CONSTRUCTIONS else small_model(**SMALL_MODELS[name])
        prompts = regression(model)
    return model, prompts, prompts.aligned_random_labels(1)


def fit(prompts):
    return "squared_error" if prompts.output == "number" else "logprob"


def same(actual, expected):
    """Equal to float noise, and not merely because both are zero."""
    size = float(expected.abs().max())
    assert size > 1e-4
    close(actual, expected, size * (1e-9 if expected.dtype == torch.float64 else 1e-4))


def some_edges(model, share, seed=0):
    names = plain(model).names
    return random.Random(seed).sample(names, round(share * len(names)))


def with_tokens(edges, prompts):
    """Each edge's tokens, for names that may end in a role."""
    tokens = {}
    for name in edges:
        edge, _, role = name.partition("@")
        tokens[edge] = tokens.get(edge, False) | (role_tokens(prompts, role) if role else prompts.real)
    return tokens


def role_tokens(prompts, role, reference=None):
    """The tokens that predict the answer are a role of their own, so that no token has two."""
    last = prompts.scored
    if not prompts.shots.any() and role != "last":
        is_changed = prompts.inputs != reference.answering(prompts).inputs
        return (is_changed if role == "changed" else ~is_changed) & prompts.real & ~last
    return last if role == "last" else prompts.select(role) & ~last


def plain_values(model, prompts, reference, edges, metric):
    outputs = plain(model).run(prompts, reference, with_tokens(edges, prompts))
    if metric == "kl":
        return kl(outputs, plain(model).outputs(prompts), prompts)
    return METRICS[metric](outputs, prompts)


def check_scores(model, prompts, reference, metric, **options):
    scores = icl.score_edges(model, prompts, reference=reference, metric=metric, steps=STEPS, **options)
    by_token = plain(model).scores_by_token(prompts, reference, METRICS[metric], STEPS)
    check_parts(scores, by_token, prompts, reference)


def check_parts(scores, by_token, prompts, reference):
    effects = by_token.sum(2).mean(1)
    same(scores.values.mean(-1), effects)
    same(scores.by_role.sum(0), effects)
    parts = [(by_token * role_tokens(prompts, role, reference)).sum(2).mean(1) for role in scores.roles]
    same(scores.by_role, torch.stack(parts))


def check_run(model, prompts, reference, edges, metric, **options):
    found = icl.evaluate_circuit(model, prompts, edges, reference=reference, metric=metric, **options)
    expected = plain_values(model, prompts, reference, edges, metric)
    close(found.values, expected, 1e-9 if expected.dtype == torch.float64 else 2e-4)


def check_scores_and_runs(model, prompts, reference, metric):
    check_scores(model, prompts, reference, metric)
    for share in (0.3, 0.9):
        check_run(model, prompts, reference, some_edges(model, share), metric)


# The oracle itself


@pytest.mark.parametrize("name", MODELS)
@torch.no_grad()
def test_the_oracle_is_the_model_with_all_edges_and_the_reference_with_none(name):
    model, prompts, reference = case(name)
    full, empty = plain(model).runs(prompts, reference, [plain(model).names, []])
    same(full, scored_logits(model, prompts))
    same(empty, scored_logits(model, reference))


def test_one_step_of_the_oracle_is_attribution_patching_in_transformer_lens():
    model = icl.load_model(tiny.hf_model("gpt2"), tokenizer=tiny.tokenizer())
    prompts, reference = (
        icl.token_prompts(model, [[*start, 7]], [[False, False, False, True]])
        for start in ([5, 80, 300], [9, 410, 33])
    )
    theirs = attribution_patch(
        model,
        prompts.inputs,
        reference.inputs,
        lambda logits: logits[0, -1].log_softmax(-1)[7],
        EdgeAttributionConfig(granularity="edge"),
    )

    def named(node):
        head, mlp = f"a{node.layer}.h{node.head}", f"m{node.layer}"
        names = {"embed": "input", "attn_head_out": head, "mlp_out": mlp, "mlp_in": mlp, "logits": "logits"}
        return names.get(node.kind, f"{head}<{node.kind[0]}>")

    oracle = PlainEdges(model, same_kernels=True)
    expected = torch.zeros(len(oracle.names), 1, 3)
    for (writer, reader), score in theirs.edge_scores.items():
        expected[oracle.numbers[f"{named(writer)}->{named(reader)}"], 0, reader.position] = -score
    same(oracle.scores_by_token(prompts, reference, logprob, steps=1), expected)


def test_the_mode_that_is_timed_gives_the_mean_of_the_oracles_scores():
    model, prompts, reference = case("gpt2")
    mean = plain(model).mean_scores(prompts, reference, logprob, STEPS, batch_size=2)
    same(mean, plain(model).scores(prompts, reference, logprob, STEPS).mean(1))


# Scores and runs


@pytest.mark.parametrize("name", MODELS)
def test_scores_and_runs_equal_the_oracles(name):
    model, prompts, reference = case(name)
    check_scores_and_runs(model, prompts, reference, fit(prompts))
    if prompts.output != "number":
        check_run(model, prompts, reference, some_edges(model, 0.6), "kl")


@pytest.mark.parametrize("name", MODELS)
def test_all_edges_give_the_model_and_none_the_reference(name):
    model, prompts, reference = case(name)
    for edges, equal in ((plain(model).names, prompts), ([], reference)):
        found = icl.evaluate_circuit(model, prompts, edges, reference=reference, metric=fit(prompts))
        same(found.values, icl.evaluate(model, equal, metric=fit(prompts)).values)


@pytest.mark.parametrize("name", ["gpt2", "neox", "qwen3", "no norm", "relu"])
def test_edges_that_are_in_the_circuit_only_at_some_roles(name):
    model, prompts, reference = case(name)
    roles = icl.score_edges(model, prompts, reference=reference, steps=1).roles
    names = [f"{edge}@{role}" for edge in plain(model).names for role in roles]
    for share in (0.2, 0.8):
        edges = random.Random(0).sample(names, round(share * len(names)))
        check_run(model, prompts, reference, edges + some_edges(model, 0.1), fit(prompts))
    everywhere = icl.evaluate_circuit(model, prompts, names, reference=reference, metric=fit(prompts))
    same(everywhere.values, icl.evaluate(model, prompts, metric=fit(prompts)).values)


@given(
    name=st.sampled_from(MODELS),
    share=st.sampled_from([0.02, 0.1, 0.25, 0.5, 0.8, 0.98]),
    seed=st.integers(0, 1000),
    batch_size=st.sampled_from([None, 1, 2, 3]),
    memory_gb=st.sampled_from([None, 0.001, 0.01]),
)
def test_any_circuit_in_any_batches(name, share, seed, batch_size, memory_gb):
    model, prompts, reference = case(name)
    options = {"batch_size": batch_size, "memory_gb": memory_gb}
    check_run(model, prompts, reference, some_edges(model, share, seed), fit(prompts), **options)
    check_scores(model, prompts, reference, fit(prompts), **options)


@pytest.mark.parametrize("scheme", ["prefix", "bag", "invicl", "causal/symmetric", "prefix/sequential"])
@pytest.mark.parametrize("name", ["gpt2", "mistral"])
def test_schemes(name, scheme):
    model, causal, _ = case(name)
    prompts = causal.under(scheme)
    check_scores_and_runs(model, prompts, prompts.aligned_random_labels(1), "logprob")


def test_a_scheme_given_by_keyword_holds_for_the_reference_too():
    model, prompts, reference = case("no norm")
    arranged, edges = (prompts.under("prefix"), reference.under("prefix")), some_edges(model, 0.7)
    scores = icl.score_edges(model, prompts, reference=reference, scheme="prefix")
    same(scores.values.mean(-1), plain(model).scores(*arranged, squared_error).mean(1))
    found = icl.evaluate_circuit(model, prompts, edges, reference=reference, scheme="prefix")
    same(found.values, plain_values(model, *arranged, edges, "squared_error"))


@pytest.mark.parametrize("name", ["gpt2", "mistral"])
def test_shared_demonstrations(name):
    model = tiny.model(name)
    prompts = tiny.prompts(model, n=5, shots=3, shared=True, instruction="Give the opposite.")
    check_scores_and_runs(model, prompts, prompts.aligned_random_labels(0), "logprob")


@pytest.mark.parametrize("name", ["softmax", "no MLP", "linear", "relu", "descent"])
def test_several_queries(name):
    model = case(name)[0]
    prompts = regression(model, queries=3)
    check_scores_and_runs(model, prompts, prompts.aligned_random_labels(0), "squared_error")


@pytest.mark.parametrize("name", ["softmax", "linear", "preprocessing"])
def test_a_reference_with_other_inputs_and_answers(name):
    model, prompts, _ = case(name)
    check_scores_and_runs(model, prompts, regression(model, seed=1), "squared_error")


@pytest.mark.parametrize("name", ["gpt2", "mistral"])
def test_pairs_that_first_differ_at_the_first_token_the_last_or_nowhere(name):
    model = tiny.model(name)
    tokens = torch.randint(2, 600, (5, 16), generator=torch.Generator().manual_seed(0))
    changed = tokens.clone()
    changed[[0, 1, 2, 3], [0, 1, 7, 13]] -= 1
    targets = [torch.arange(16) >= 14] * 5
    prompts, reference = (icl.token_prompts(model, ids, targets) for ids in (tokens, changed))
    check_scores_and_runs(model, prompts, reference, "logprob")


def test_targets_before_and_after_the_first_difference(llama):
    tokens = torch.randint(2, 600, (3, 10), generator=torch.Generator().manual_seed(0))
    targets = [torch.isin(torch.arange(10), torch.tensor([2, 8, 9]))] * 3
    changed = tokens - (torch.arange(10) == 5).long()
    prompts, reference = (icl.token_prompts(llama, ids, targets) for ids in (tokens, changed))
    check_scores_and_runs(llama, prompts, reference, "logprob")


def free_text(model, answers, foils=None):
    """Clean and corrupted prompts, whose words differ at several places and have the same lengths."""
    sides = (
        ["If yes met no, no was", "yes and no and yes", "Q: no"],
        ["If yes met no, yes was", "no and no and no", "Q: yes"],
    )
    return [
        icl.free_text_prompts(model, list(zip(texts, answers, strict=True)), foils=foils) for texts in sides
    ]


@pytest.mark.parametrize("name", ["gpt2", "qwen3"])
def test_foils_of_one_token(name):
    model = tiny.model(name)
    prompts, reference = free_text(model, [" yes", " no", " New"], foils=[" no", " York", " yes"])
    assert prompts.most_scored == 1
    check_scores_and_runs(model, prompts, reference, "logit_diff")
    default = icl.score_edges(model, prompts, reference=reference)
    same(default.values.mean(-1), plain(model).scores(prompts, reference, logit_diff, steps=5).mean(1))


@pytest.mark.parametrize("name", ["gpt2", "qwen3"])
def test_foils_of_several_tokens(name):
    model = tiny.model(name)
    answers, foils = [" New York", " no", " yes yes no"], [" New Delhi", " New York", " no"]
    prompts, reference = free_text(model, answers, foils)
    versions, edges = [free_text(model, answers), free_text(model, foils)], some_edges(model, 0.7)

    scores = icl.score_edges(model, prompts, reference=reference, steps=STEPS)
    right, wrong = (plain(model).scores(*pair, logprob, STEPS) for pair in versions)
    same(scores.values.mean(-1), (right - wrong).mean(1))
    same(scores.by_role.sum(0), (right - wrong).mean(1))

    right, wrong = (plain_values(model, *pair, edges, "logprob") for pair in versions)
    same(icl.evaluate_circuit(model, prompts, edges, reference=reference).values, right - wrong)


def test_a_reference_is_fed_the_answers_of_the_prompts(llama):
    prompts, _ = free_text(llama, [" New York", " no", " yes yes no"])
    _, reference = free_text(llama, [" no", " New Delhi", " no no yes"])
    check_scores_and_runs(llama, prompts, reference, "logprob")


def test_the_margin_over_the_best_of_several_labels(llama):
    words = [word for word, _ in icl.TextTask.builtin("antonym").pairs[:12]]
    task = icl.TextTask(list(zip(words, ["yes", "no", "New"] * 4, strict=True)))
    prompts = task.prompts(llama, n=4, shots=3)
    check_scores_and_runs(llama, prompts, prompts.aligned_random_labels(0), "logit_diff")


def test_a_metric_of_the_users_own():
    model, prompts, reference = case("llama")

    def first_entropy(outputs, targets):
        return torch.special.entr(outputs[0].softmax(-1)).sum()

    def of_all(outputs, prompts):
        parts = outputs.split(prompts.scored.sum(1).tolist())
        return torch.stack([first_entropy(part, None) for part in parts])

    scores = icl.score_edges(model, prompts, reference=reference, metric=first_entropy, steps=STEPS)
    same(scores.values.mean(-1), plain(model).scores(prompts, reference, of_all, STEPS).mean(1))
    edges = some_edges(model, 0.7)
    found = icl.evaluate_circuit(model, prompts, edges, reference=reference, metric=first_entropy)
    same(found.values, of_all(plain(model).run(prompts, reference, edges), prompts))


def test_the_default_reference_is_random_labels_of_the_same_lengths():
    model, prompts, reference = case("llama")
    differs = prompts.inputs != reference.inputs
    assert differs.any(1).all() and not (differs & ~prompts.select("labels")).any()
    scores = icl.score_edges(model, prompts, metric="logprob", steps=1, seed=1)
    same(scores.values.mean(-1), plain(model).scores(prompts, reference, logprob, steps=1).mean(1))
    found = icl.evaluate_circuit(model, prompts, [], metric="logprob", seed=1)
    same(found.values, plain_values(model, prompts, reference, [], "logprob"))


@pytest.mark.parametrize("name", ["gpt2", "neox", "uneven heads", "preprocessing"])
def test_the_table_of_scores(name):
    model, prompts, reference = case(name)
    scores = icl.score_edges(model, prompts, reference=reference, metric=fit(prompts), steps=STEPS)
    expected = plain(model).scores(prompts, reference, METRICS[fit(prompts)], STEPS)
    names = plain(model).names
    assert scores.graph.names() == names
    table = scores.to_frame().set_index("edge").loc[names]
    low, high = icl.interval(expected)
    for column, values in {"effect": expected.mean(1), "low": low, "high": high}.items():
        same(torch.tensor(table[column].to_numpy()), values.to(expected))
    assert scores.top(3) == [names[edge] for edge in expected.mean(1).abs().topk(3).indices]


def test_many_prompts_are_kept_in_few_groups_with_the_same_mean():
    model = case("softmax")[0]
    prompts = regression(model, n=45)[[*range(45), 0, 0, 7]]
    reference = prompts.aligned_random_labels(0)
    check_scores(model, prompts, reference, "squared_error", batch_size=7)
    assert icl.score_edges(model, prompts, steps=1).values.shape == (len(plain(model).names), 32)


# Refusals


@pytest.mark.parametrize("analysis", ["score_edges", "evaluate_circuit", "find_circuit"])
def test_pairs_that_do_not_line_up_are_refused_by_number(llama, analysis):
    texts = [["Q:" + " yes" * 3, " no"]] * 20
    others = [["Q:" + " no" * (4 if number in (13, 17) else 3), " no"] for number in range(20)]
    prompts, reference = (icl.free_text_prompts(llama, side) for side in (texts, others))
    edges = [[]] if analysis == "evaluate_circuit" else []
    with pytest.raises(ValueError, match=r"\b13\b.*\b17\b"):
        getattr(icl, analysis)(llama, prompts, *edges, reference=reference)


@pytest.mark.parametrize("name", ["Gemma 3", "OLMo 2", "LFM2", "Falcon-H1"])
def test_other_architectures_are_refused_by_name(name):
    model = icl.load_model(architectures.source_of(name), tokenizer=tiny.tokenizer())
    prompts = tiny.prompts(model)
    with pytest.raises(ValueError, match=model.cfg.architecture):
        icl.score_edges(model, prompts)
    with pytest.raises(ValueError, match=model.cfg.architecture):
        icl.evaluate_circuit(model, prompts, [])


@pytest.mark.parametrize("edge", ["a1.h0->a1.h1<q>", "a0.h0->m0", "a3.h0->logits", "m0->logits@nowhere"])
def test_an_edge_that_the_model_lacks_is_refused_by_name(edge):
    model, prompts, _ = case("neox")
    with pytest.raises(ValueError, match=re.escape(edge.rpartition("@")[2])):
        icl.evaluate_circuit(model, prompts, ["m0->logits", edge])


def test_the_model_is_left_as_it_was():
    source = tiny.hf_model("gpt2", resid_pdrop=0.5, attn_pdrop=0.5)
    model = icl.load_model(source, tokenizer=tiny.tokenizer()).train()
    prompts = tiny.prompts(model)
    reference = prompts.aligned_random_labels(0)

    def state():
        modules = [
            (module.training, list(module._forward_hooks), "forward" in vars(module))
            for module in model.original_model.modules()
        ]
        weights = [(weight.grad, weight.requires_grad, weight.tolist()) for weight in model.parameters()]
        return modules, weights, torch.get_rng_state().tolist(), random.getstate(), torch.is_grad_enabled()

    before = state()
    check_scores_and_runs(model, prompts, reference, "logprob")
    icl.find_circuit(model, prompts, size=10, iterations=2)
    icl.estimate_heads(model, prompts, steps=2, check=0)
    assert state() == before


@pytest.mark.parametrize("mode", [torch.no_grad, torch.inference_mode])
def test_scores_do_not_need_the_caller_to_allow_gradients(mode):
    model, prompts, reference = case("llama")
    with mode():
        scores = icl.score_edges(model, prompts, reference=reference, metric="logprob", steps=STEPS)
        circuit = icl.find_circuit(model, prompts, size=5, iterations=2)
    assert circuit.edges == icl.find_circuit(model, prompts, size=5, iterations=2).edges
    check_parts(scores, plain(model).scores_by_token(prompts, reference, logprob, STEPS), prompts, reference)
