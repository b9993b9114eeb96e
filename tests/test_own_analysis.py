"""The manual's three analyses, exactly as they are written there, against plain hooks."""

import re
from pathlib import Path

import pytest
import tiny
import torch
from tiny import close

import interp_icl as icl

PAGE = (Path(__file__).parent.parent / "docs/own-analysis.md").read_text()
TASKS, NEURONS, MOVERS, _ = re.findall(r"```python\n(.*?)```", PAGE, re.DOTALL)


@pytest.fixture(scope="module")
def made(model_folder):
    names = {}
    exec((TASKS + NEURONS + MOVERS).replace("openai-community/gpt2", model_folder.as_posix()), names)
    return names


def putting(prompts, name, values, unit=slice(None)):
    """Hooks that put ``values[prompt]`` into a unit at the last token."""

    def hooks(index):
        def put(x, hook):
            x[0, prompts.last[index], unit] = values[index][unit]

        return [(name, put)]

    return hooks


def at_last(model, prompts, name):
    return [tiny.cached(model, prompts, index, name)[prompts.last[index]] for index in range(len(prompts))]


def margin(model, prompts, hooks):
    """The answer's log-probability minus that of the foil."""
    texts = [[item.query, foil] for item, foil in zip(prompts.items, prompts.origin.foils, strict=True)]
    foiled = icl.free_text_prompts(model, texts)
    return tiny.plain_logprob(model, prompts, hooks) - tiny.plain_logprob(model, foiled, hooks)


@pytest.mark.parametrize("example", [TASKS, NEURONS, MOVERS])
def test_an_example_is_short_and_public(example):
    assert len(example.splitlines()) <= 15
    assert set(re.findall(r"\bicl\.(\w+)", example)) <= set(icl.__all__) and "from interp_icl" not in example


def test_patching_between_tasks(made):
    model, prompts, name = made["model"], made["prompts"][:4], "blocks.1.hook_resid_post"
    donors = [
        task.prompts(model, n=32, shots=5, seed=1)[:4]
        for task in (icl.TextTask(made["past"]), made["copying"])
    ]
    patched, control = (
        tiny.plain_logprob(model, prompts, putting(prompts, name, at_last(model, given, name))).exp()
        for given in donors
    )
    expected = patched - control
    close(made["transfer"].values[1, :4], expected, 1e-3 * float(expected.abs().max()))


def test_the_neurons_that_matter(made):
    model, prompts, neurons = made["model"], made["held_out"], made["neurons"]
    layer, neuron = neurons.variants[0]
    name = f"blocks.{layer}.mlp.hook_post"
    mean = torch.stack(at_last(model, prompts.random_labels(), name)).mean(0)
    ablated = tiny.plain_logprob(model, prompts, putting(prompts, name, [mean] * len(prompts), neuron))
    close(neurons.values[0], ablated - tiny.plain_logprob(model, prompts))
    ranking = made["ranking"]
    mean = torch.stack(at_last(model, ranking.random_labels(), name)).mean(0)
    nudged = [state.lerp(mean, 0.01) for state in at_last(model, ranking, name)]
    slope = tiny.plain_logprob(model, ranking, putting(ranking, name, nudged, neuron)) - tiny.plain_logprob(
        model, ranking
    )
    assert made["estimates"].min() == pytest.approx(float(slope.mean()) / 0.01, rel=0.05)


def test_the_head_sweep(made):
    model, clean, corrupted, name = (
        made["model"],
        made["clean"][:4],
        made["corrupted"][:4],
        "blocks.1.attn.hook_z",
    )
    patched = margin(model, corrupted, putting(corrupted, name, at_last(model, clean, name), 2))
    close(made["movers"].values[1, 2, :4], patched - margin(model, corrupted, lambda _: []), 1e-3)


@pytest.mark.pretrained
def test_the_head_sweep_finds_the_name_movers():
    names = {"icl": icl, "model": icl.load_model("openai-community/gpt2")}
    exec(f"import random\n{MOVERS}", names)
    order = [divmod(index, 12) for index in names["movers"].values.mean(-1).flatten().argsort().tolist()]
    assert order[-1] == (9, 9) and (9, 6) in order[-3:] and order[:2] == [(10, 7), (11, 10)]
    model, clean, corrupted = names["model"], names["clean"][:2], names["corrupted"][:2]
    hooks = putting(corrupted, "blocks.10.attn.hook_z", at_last(model, clean, "blocks.10.attn.hook_z"), 0)
    expected = margin(model, corrupted, hooks) - margin(model, corrupted, lambda _: [])
    close(names["movers"].values[10, 0, :2], expected, 1e-3)
