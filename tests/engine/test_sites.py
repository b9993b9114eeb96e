"""Every site, operation and kind of value: the fast path, the plain one and plain hooks all agree."""

import pytest
import tiny
import torch
from hypothesis import given, settings
from hypothesis import strategies as st
from tiny import close

import interp_icl as icl
from interp_icl.engine.sites import SITES

HOOKS = {
    **{site: f"hook_{site}" for site in ("resid_pre", "attn_out", "resid_mid", "mlp_out", "resid_post")},
    **{site: f"attn.hook_{site}" for site in "qkvz"},
    "mlp_pre": "mlp.hook_pre",
    "mlp_post": "mlp.hook_post",
}
PARALLEL = "neox", "gptj"
APPLY = {"set": lambda old, value: value, "add": torch.add, "scale": torch.mul}


def hook_name(site, layer):
    return f"blocks.{layer}.{HOOKS[site]}"


def plain_hooks(edit, where, value):
    """In place, which under no_grad is the one way that hook_resid_mid reaches the residual stream."""
    units = edit.heads or edit.neurons or slice(None)

    def for_prompt(index):
        def hook(x, hook):
            for position in where[index].nonzero()[:, 0].tolist():
                old = x[0, position, units]
                new = APPLY[edit.operation](old, value(index, position, x[0, position])[units])
                x[0, position, units] = new

        return [(hook_name(edit.site, edit.layer), hook)]

    return for_prompt


def test_no_site_is_left_out():
    assert set(SITES) == {*HOOKS, "scores", "pattern"}


def test_every_site_matches_a_plain_hook(any_model):
    prompts = tiny.prompts(any_model, shared=True)
    where = prompts.select("inputs+last")
    has_middle = not any_model.cfg.parallel_attn_mlp
    for site in [site for site in HOOKS if has_middle or site != "resid_mid"]:
        units = {"heads": [1]} if site in "qkvz" else {"neurons": [5, 2]} if "mlp_p" in site else {}
        edits = {
            layer: icl.Edit(site, layer, positions=where, operation="scale", value=-3, **units)
            for layer in (2, 0, 1)
        }
        swept = icl.sweep(any_model, prompts, edits)
        assert swept.settings["path"] == "fast"
        for edit, effect in zip(edits.values(), swept.values, strict=True):
            hooks = plain_hooks(edit, where, lambda _, __, x: torch.full_like(x, -3))
            close(swept.baseline + effect, tiny.plain_logprob(any_model, prompts, hooks))
            assert effect.abs().max() > 1e-3


@settings(max_examples=5)
@pytest.mark.parametrize("operation", APPLY)
@pytest.mark.parametrize("site", HOOKS)
@given(
    name=st.sampled_from(["gpt2", "llama", "gemma2", "neox"]),
    kind=st.sampled_from(["number", "tensor", "each prompt", "from", "mean", "function"]),
    positions=st.sampled_from(["last", "labels[0]", "template", "query_input.last", "all"]),
    layer=st.integers(0, 2),
    shared=st.booleans(),
    some_units=st.booleans(),
)
def test_fast_equals_plain_equals_hooks(site, operation, name, kind, positions, layer, shared, some_units):
    model = tiny.model("llama" if site == "resid_mid" and name in PARALLEL else name)
    prompts = tiny.prompts(model, n=4, shared=shared)
    where = prompts.select(positions)
    others = prompts.inputs.where(prompts.select("bos+answer"), (prompts.inputs * 7 + 1) % 500)
    other = type(prompts)(**(vars(prompts[:]) | {"inputs": others}))
    donors = [tiny.cached(model, other, index, hook_name(site, layer)) for index in range(4)]
    noise = torch.randn(4, *donors[0].shape[1:], generator=torch.Generator().manual_seed(layer))
    kinds = prompts.roles.masked_fill(prompts.select("last"), -1)

    def mean(index, position, _):
        alike = [rows[kinds[i, : len(rows)] == kinds[index, position]] for i, rows in enumerate(donors)]
        return torch.cat(alike).mean(0)

    value, expected = {
        "number": (0.5, lambda _, __, x: torch.full_like(x, 0.5)),
        "tensor": (noise[0], lambda *_: noise[0]),
        "each prompt": (noise, lambda index, *_: noise[index]),
        "from": (icl.From(other), lambda index, position, _: donors[index][position]),
        "mean": (icl.Mean(other), mean),
        "function": (torch.sin, lambda _, __, x: x.sin()),
    }[kind]
    units = {"heads": [1]} if site in "qkvz" else {"neurons": [9, 4]} if "mlp_p" in site else {}
    edit = icl.Edit(
        site, layer, positions=positions, operation=operation, value=value, **(units if some_units else {})
    )
    scores = tiny.plain_logprob(model, prompts, plain_hooks(edit, where, expected))
    for fast in (True, False):
        swept = icl.sweep(model, prompts, {"edit": edit}, fast=fast, batch_size=3)
        assert (swept.settings["path"] == "fast") == fast
        close(swept.baseline + swept.values[0], scores, 1e-3)
    with icl.editing(model, edit):
        close(icl.evaluate(model, prompts).values, scores, 1e-3)


@pytest.mark.parametrize("operation", APPLY)
@pytest.mark.parametrize(("site", "hook"), [("scores", "attn_scores"), ("pattern", "pattern")])
def test_attention_edits_equal_plain_hooks(llama, site, hook, operation):
    prompts = tiny.prompts(llama)
    pairs = prompts.select("query")[:, :, None] & prompts.select("labels")[:, None]

    def hooks(index):
        def edited(x, hook):
            length = x.shape[-1]
            x[0, 1] = torch.where(pairs[index, :length, :length], APPLY[operation](x[0, 1], 0.3), x[0, 1])

        return [(f"blocks.1.attn.hook_{hook}", edited)]

    swept = icl.sweep(llama, prompts, {0: icl.Edit(site, 1, [1], "query", operation, 0.3, "labels")})
    close(swept.baseline + swept.values[0], tiny.plain_logprob(llama, prompts, hooks))


def test_edits_of_one_layer_apply_in_the_order_of_their_sites(llama):
    prompts, clamp = tiny.prompts(llama), lambda x: x.clamp(max=0.2)
    sites = ["resid_mid", "attn_out", "resid_pre", "mlp_pre"]

    def hooks(_):
        return [(hook_name(site, 1), lambda x, hook: x.clamp_(max=0.2)) for site in sites]

    for fast in (True, False):
        swept = icl.sweep(llama, prompts, {0: [icl.Edit(site, 1, value=clamp) for site in sites]}, fast=fast)
        close(swept.baseline + swept.values[0], tiny.plain_logprob(llama, prompts, hooks))


def test_a_fused_activation_does_not_hide_the_neurons():
    model = tiny.model("gpt2")
    prompts = tiny.prompts(model)
    read = icl.activations(model, prompts, "mlp_pre", layers=[1], positions="last").values[0]
    expected = [tiny.cached(model, prompts, i, "blocks.1.mlp.hook_pre")[prompts.last[i]] for i in range(4)]
    close(read, torch.stack(expected))
    with icl.editing(model, icl.Edit("mlp_pre", 1, operation="scale", value=-1)):
        assert icl.generate(model, prompts, 3) == icl.generate(model, prompts, 3, fast=False)


@pytest.mark.parametrize("name", PARALLEL)
def test_a_parallel_block_has_no_middle(name):
    model = tiny.model(name)
    with pytest.raises(ValueError, match="side by side"):
        icl.activations(model, tiny.prompts(model), "resid_mid")


def test_a_small_model_has_the_new_sites():
    model = icl.small_model(3, layers=2)
    prompts = icl.RegressionTask(dim=3).prompts(model, 4, 3)
    for site in ("resid_mid", "mlp_pre", "mlp_post"):
        edit = icl.Edit(site, 0, operation="scale", value=-2)
        name = hook_name(site, 0)
        outputs = model.run_with_hooks(prompts.inputs, fwd_hooks=[(name, lambda x, hook: -2 * x)])
        errors = (outputs[..., 0] - prompts.targets)[prompts.scored].square()
        swept = icl.sweep(model, prompts, {site: edit})
        close(swept.baseline + swept.values[0], errors.detach())


class Autoencoder(torch.nn.Module):
    """Random, with the two methods of an SAELens autoencoder."""

    def __init__(self):
        super().__init__()
        generator = torch.Generator().manual_seed(0)
        self.W_enc = torch.nn.Parameter(torch.randn(32, 64, generator=generator) / 6)
        self.W_dec = torch.nn.Parameter(torch.randn(64, 32, generator=generator) / 6)

    def encode(self, x):
        return (x @ self.W_enc).relu()

    def decode(self, features):
        return features @ self.W_dec


def test_an_autoencoder_is_spliced_in_by_a_function(llama):
    prompts, sae = tiny.prompts(llama), Autoencoder()

    def without(feature):
        return lambda x: x - sae.encode(x)[:, feature, None] * sae.W_dec[feature]

    functions = {"spliced": lambda x: sae.decode(sae.encode(x)), "no 3": without(3), "no 7": without(7)}
    swept = icl.sweep(
        llama, prompts, {name: icl.Edit("resid_post", 1, value=f) for name, f in functions.items()}
    )
    assert swept.settings["path"] == "fast" and swept.values.abs().amax(1).min() > 1e-2
    for function, effect in zip(functions.values(), swept.values, strict=True):
        hooks = [("blocks.1.hook_resid_post", lambda x, hook, function=function: function(x[0])[None])]
        close(swept.baseline + effect, tiny.plain_logprob(llama, prompts, lambda _, hooks=hooks: hooks))
    assert sae.W_enc.grad is None


@pytest.mark.parametrize(
    ("changes", "message"),
    [
        ({"value": lambda x: x - x.mean(0)}, "treat each token alone"),
        ({"value": lambda x: x + torch.randn(x.shape, generator=NOISE)}, "treat each token alone"),
        ({"value": lambda x: x[:, 0]}, "shape that it is given"),
        ({"value": lambda x: None}, "not NoneType"),
        ({"value": torch.zeros(3, 32)}, "each of 3 prompts, but the analysis runs 4"),
        ({"value": torch.zeros(4, 31)}, r"takes \(32,\)"),
        ({"site": "mlp_post", "neurons": [48]}, "between 0 and 47"),
        ({"site": "mlp_post", "neurons": [1, 1]}, "distinct"),
        ({"site": "mlp_post", "heads": [0]}, "neurons="),
        ({"heads": [0]}, "at the site z"),
        ({"neurons": [0]}, "only to edits of mlp_pre"),
        ({"positions": ["labels", "last"]}, "labels\\+last"),
        ({"positions": "labels[5]"}, "never fire"),
    ],
)
def test_bad_edits_are_refused(llama, changes, message):
    with pytest.raises(ValueError, match=message):
        icl.sweep(llama, tiny.prompts(llama), {0: icl.Edit(**({"site": "resid_post", "layer": 1} | changes))})


NOISE = torch.Generator().manual_seed(0)
