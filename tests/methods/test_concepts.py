import pytest
import tiny
import torch

import interp_icl as icl
from interp_icl.methods.vectors.extraction import RANKINGS
from interp_icl.methods.vectors.vector import ZERO_SHOT
from interp_icl.tasks.splits import Sizes, pair_parts, split

TASK = icl.TextTask(icl.TextTask.builtin("antonym").pairs[:60], "sixty")


def parts(model):
    return split(model, TASK, [None], 2, Sizes(), 0, {})


def at_last(model, prompts, name):
    cache = model.run_with_cache(prompts.inputs, names_filter=name)[1]
    return cache[name][torch.arange(len(prompts)), prompts.last].detach()


@pytest.fixture(scope="module")
def vector():
    return icl.concept_vector(tiny.model("gpt2"), TASK, shots=2, heads=3)


def test_effects_and_vector_match_plain_hooks(vector):
    model = tiny.model("gpt2")
    own = parts(model)
    means = [at_last(model, own.clean, f"blocks.{layer}.attn.hook_z").mean(0) for layer in range(3)]
    shuffled = own.ranking.shuffled(0)
    for head in [(0, 1), (2, 3)]:
        hooks = tiny.setting_heads([head], shuffled.select("last"), lambda _, layer: means[layer])
        expected = (
            tiny.plain_logprob(model, shuffled, hooks).exp() - tiny.plain_logprob(model, shuffled).exp()
        )
        torch.testing.assert_close(vector.effects[0][head], expected, rtol=1e-2, atol=1e-8)
    best = (
        vector.effects[RANKINGS.index(vector.settings["ranked on"])]
        .mean(2)
        .flatten()
        .topk(3)
        .indices.tolist()
    )
    assert vector.heads == [list(divmod(index, 4)) for index in best]
    tiny.close(vector.vector, sum(means[i][j] @ model.blocks[i].attn.W_O[j] for i, j in vector.heads))


@pytest.mark.parametrize("name", ["gemma2", "llama"])
def test_all_heads_sum_to_what_attention_writes(name):
    model = tiny.model(name)
    found = icl.concept_vector(model, TASK, shots=2, heads=12, layer=0, n=2)
    written = [at_last(model, parts(model).clean, f"blocks.{i}.hook_attn_out").mean(0) for i in range(3)]
    tiny.close(found.vector, sum(written))


def test_apply_injects_at_each_prompts_own_last_token(vector):
    model = tiny.model("gpt2")
    prompts = tiny.prompts(model, n=6)
    assert len(prompts.last.unique()) > 1

    def hooks(index):
        def add(state, hook):
            state[0, prompts.last[index]] += 2 * vector.vector

        return [(f"blocks.{vector.layer}.hook_out", add)]

    with (3 * vector - vector).apply(model, prompts):
        tiny.close(icl.evaluate(model, prompts).values, tiny.plain_logprob(model, prompts, hooks))


def test_generation_is_steered_as_by_a_plain_hook(vector):
    model, strong = tiny.model("gpt2"), vector.at(0) * 20
    prompts, expected = tiny.prompts(model, n=3, shots=0), []
    for index, last in enumerate(prompts.last.tolist()):
        tokens = prompts.inputs[index : index + 1, : last + 1]

        def add(state, hook, last=last):
            state[0, last] += strong.vector

        for _ in range(3):
            logits = model.run_with_hooks(tokens, fwd_hooks=[("blocks.0.hook_out", add)])
            tokens = torch.cat([tokens, logits[:, -1:].argmax(2)], 1)
        expected.append(model.tokenizer.decode(tokens[0, -3:]))
    with strong.apply(model, prompts):
        steered = icl.generate(model, prompts, 3)
    assert steered == expected != icl.generate(model, prompts, 3)


def test_batch_size_and_test_pairs_change_nothing(vector):
    model = tiny.model("gpt2")
    tiny.close(icl.concept_vector(model, TASK, shots=2, heads=3, batch_size=7).vector, vector.vector)
    test = set(pair_parts(TASK, 2, 0)[2])
    altered = icl.TextTask([(x, y.upper()) if (x, y) in test else (x, y) for x, y in TASK.pairs])
    other = icl.concept_vector(model, altered, shots=2, heads=3)
    assert torch.equal(other.vector, vector.vector) and other.layer == vector.layer


@pytest.mark.parametrize("seed", range(5))
def test_reverses_and_repeated_inputs_stay_together(seed):
    pairs = [
        *TASK.pairs,
        *((y.title(), x) for x, y in TASK.pairs),
        *((x, "other") for x, _ in TASK.pairs[:9]),
    ]
    found = pair_parts(icl.TextTask(pairs), 10, seed)
    assert sorted(pair for part in found for pair in part) == sorted(pairs)
    for key in (lambda x, y: x.lower(), lambda x, y: frozenset((x.lower(), y.lower()))):
        keys = [{key(*pair) for pair in part} for part in found]
        assert sum(map(len, keys)) == len(set().union(*keys))


def test_a_task_that_the_model_cannot_do_is_said_to_fail(vector):
    assert not vector.works and "does not work" in vector.title()
    assert "does not learn this task from examples" in vector.notes()[0]


def test_saving_decoding_and_refusals(vector, tmp_path):
    model = tiny.model("gpt2")
    prompts = tiny.prompts(model)
    for index, own in enumerate((vector, vector + vector)):
        own.save(tmp_path / str(index))
        loaded = icl.load_result(tmp_path / str(index))
        assert torch.equal(loaded.vector, own.vector) and repr(loaded) == repr(own) and loaded.plot()
    best = model.unembed(model.ln_final(vector.vector[None, None])).argmax()
    assert vector.decode(model, 1) == [model.tokenizer.decode([int(best)])]
    half = icl.load_model(tiny.hf_model("gpt2"), tokenizer=tiny.tokenizer(), dtype="bfloat16")
    assert len(vector.decode(half, 3)) == 3
    for other in (icl.untrained_like(model), tiny.model("llama")):
        with pytest.raises(ValueError, match="other weights"):
            vector.apply(other, prompts)
    with pytest.raises(ValueError, match="layers 0 and 1"):
        vector.at(0) + vector.at(1)
    with pytest.raises(ValueError, match=r"at least 30, and .* has 20"):
        icl.concept_vector(model, icl.TextTask(TASK.pairs[:20]))


def test_state_is_the_mean_residual(llama):
    found = icl.concept_vector(llama, TASK, method="state", shots=2, layer=1)
    tiny.close(found.vector, at_last(llama, parts(llama).clean, "blocks.1.hook_out").mean(0))
    assert found.operation == "set"


def test_soft_tokens_learn_a_constant_answer(llama):
    task = icl.TextTask([(x, "yes") for x, _ in TASK.pairs])
    found = icl.concept_vector(llama, task, method="soft-tokens", shots=2)
    prompts = task.prompts(llama, n=8, shots=0)
    with found.apply(llama, prompts):
        steered = icl.evaluate(llama, prompts).mean
    assert steered > icl.evaluate(llama, prompts).mean + 2
    assert all(weight.grad is None for weight in llama.parameters())


def test_ranking_across_tasks_averages_their_effects(vector):
    both = icl.concept_vector(tiny.model("gpt2"), TASK, shots=2, rank_with=[icl.TextTask.builtin("parity")])
    assert both.effects.shape[3] == 50 and torch.equal(both.effects[..., :25], vector.effects)


@pytest.mark.parametrize("method", ["heads", "state", "soft-tokens"])
def test_regressors(method):
    model, task = icl.small_model(3, layers=2), icl.RegressionTask(dim=3)
    found = icl.concept_vector(model, task, method=method, shots=4)
    test = split(model, task, [], 4, Sizes(), 0, {}).test.zero_shot()
    tiny.close(test.noiseless[:, 0], test.xs[:, 0] @ test.parameters["w"][0])
    tiny.close(found.series()[ZERO_SHOT], icl.evaluate(model, test).values)
    with found.apply(model, test):
        tiny.close(found.series()["zero-shot + vector"], icl.evaluate(model, test).values)


@pytest.mark.pretrained
def test_the_default_vector_teaches_gpt2_the_past_tense():
    model = icl.load_model("openai-community/gpt2")
    found = icl.concept_vector(model, icl.TextTask.builtin("past-tense"), n=32)
    scores = {name: float(values.mean()) for name, values in found.series().items()}
    assert found.works and scores["zero-shot + vector"] > scores[ZERO_SHOT] + 0.3
    assert scores["control: random vector"] < scores[ZERO_SHOT] + 0.1


def test_the_control_task_is_not_the_task_in_other_letters(llama):
    titled = icl.TextTask([(x.title(), y.title()) for x, y in TASK.pairs])
    assert split(llama, titled, [None], 2, Sizes(), 0, {}).others[0][0].settings["task"] != "antonym"
