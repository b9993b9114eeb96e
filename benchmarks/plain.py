"""The seconds that plain TransformerLens, torch and scikit-learn code takes for the parts of a job.

Each part is timed on a sample of the prompts, heads or steps, and multiplied out. Passes are batched, have
our kernels, take no needless gradient, and unembed only positions at which some prompt is scored. Intervals
and reports are not counted.
"""

import copy
import functools
import warnings
from collections.abc import Callable
from typing import Any

import numpy as np
import torch
from measuring import our_kernels, seconds
from sklearn.linear_model import Lasso, Ridge, RidgeCV
from sklearn.neighbors import KNeighborsRegressor
from sklearn.pipeline import make_pipeline
from sklearn.preprocessing import StandardScaler
from transformers import AutoModelForCausalLM

import interp_icl as icl

TIMED: dict[Any, float] = {}
"""What has been timed in this run."""

_SAMPLE_NUMBERS = 2**21  # tokens times width in the timed batch


def once(key: Any, job: Callable[[], Any]) -> float:
    """The best of up to five runs, or as many as fit in two seconds."""
    if key not in TIMED:
        times = [seconds(job)]
        while len(times) < 2 or (len(times) < 5 and sum(times) < 2):
            times.append(seconds(job))
        TIMED[key] = min(times)
    return TIMED[key]


def _per_batch(timed: Callable[..., Any]) -> Callable[..., float]:
    """Time ``timed(model, batch, ...)`` on one batch, and scale that to all of the prompts."""

    @functools.wraps(timed)
    def scaled(model: Any, prompts: icl.Prompts, *args: Any) -> float:
        batch = prompts[: max(1, _SAMPLE_NUMBERS // model.cfg.d_model // int(prompts.lengths.max()))]
        key = timed.__name__, model.cfg.model_name, batch.inputs.shape, batch.scheme, args
        with our_kernels(model):
            return once(key, lambda: timed(model, batch, *args)) * len(prompts) / len(batch)

    return scaled


def _given(model: Any, batch: icl.Prompts) -> dict[str, Any]:
    given = {"input": batch.inputs, "logits_to_keep": batch.scored.any(0).nonzero()[:, 0]}
    if not batch.is_causal:
        mask = torch.zeros(batch.visible().shape).masked_fill(~batch.visible(), -1e30)[:, None]
        given |= {"attention_mask": mask, "position_ids": batch.positions}
    return given


@_per_batch
@torch.no_grad()
def forward(model: Any, batch: icl.Prompts, *kept: str) -> None:
    """One pass, which caches the ``kept`` hooks of every block. A hook that edits costs no more."""
    names = [f"blocks.{layer}.{name}" for layer in range(len(model.blocks)) for name in kept]
    run = functools.partial(model.run_with_cache, names_filter=names) if names else model
    output = run(**_given(model, batch))
    (output[0] if names else output).log_softmax(-1)


@_per_batch
def backward(model: Any, batch: icl.Prompts) -> None:
    """The gradient at every head's output."""
    found: list[torch.Tensor] = []

    def tap(z: torch.Tensor, hook: Any) -> torch.Tensor:
        found.append(z.clone().requires_grad_())
        return found[-1]

    hooks = [(f"blocks.{layer}.attn.hook_z", tap) for layer in range(len(model.blocks))]
    model.requires_grad_(False)
    outputs = model.run_with_hooks(**_given(model, batch), fwd_hooks=hooks)
    torch.autograd.grad(outputs.logsumexp(-1).sum(), found)
    model.requires_grad_(True)


@functools.cache
def unbridged(name: str) -> Any:
    return AutoModelForCausalLM.from_pretrained(name, dtype=torch.float32)


@_per_batch
def generate(model: Any, batch: icl.Prompts, count: int) -> None:
    """Hugging Face's, with its cache."""
    tokens = batch.inputs[:, : int(batch.last.float().mean()) + 1]
    lengths = {"min_new_tokens": count, "max_new_tokens": count, "pad_token_id": 0}
    source = unbridged(model.cfg.model_name)
    with our_kernels(source):
        source.generate(tokens, attention_mask=torch.ones_like(tokens), do_sample=False, **lengths)


def fine_tune(model: Any, prompts: icl.Prompts) -> float:
    """A step on the key and value weights for each demonstration, prompt by prompt. No model is copied."""
    lesson = prompts[0].zero_shot()
    weights = [getattr(block.attn, site).original_component.weight for block in model.blocks for site in "kv"]

    def step() -> None:
        model.requires_grad_(False)
        for weight in weights:
            weight.requires_grad_()
        slopes = torch.autograd.grad(model(**_given(model, lesson)).log_softmax(-1)[..., 0].sum(), weights)
        torch._foreach_add_([weight.data for weight in weights], slopes, alpha=0.0)
        model.requires_grad_(True)

    with our_kernels(model, training=True):
        each = once("step", step)
    return each * int(prompts.shots.sum()) + forward(model, prompts.zero_shot())


def untrained(model: Any) -> float:
    def build() -> None:
        blank = AutoModelForCausalLM.from_config(copy.deepcopy(model.original_model.config))
        type(model).boot_transformers(model.cfg.model_name, hf_model=blank, tokenizer=model.tokenizer)

    return once("untrained", build)


def random_features(model: Any, prompts: icl.Prompts, counts: tuple[int, ...]) -> float:
    """The keys' features in one layer, and one autograd step on them, in float64."""
    keys = torch.randn(model.cfg.n_heads, int(prompts.lengths.max()), model.cfg.d_head).double()

    def step() -> None:
        for count in counts:
            features = (
                keys @ torch.randn(keys.shape[2], count).double() - keys.square().sum(2, True) / 2
            ).exp()
            weights = (features.mT @ keys).requires_grad_()
            ((features @ weights) * keys).sum().backward()

    return once(("features", keys.shape), step) * len(prompts)


@_per_batch
def weighing(model: Any, batch: icl.Prompts) -> None:
    """One layer's attention pattern times its values."""
    shape = len(batch), model.cfg.n_heads, batch.inputs.shape[1]
    torch.ones(*shape, shape[2]) @ torch.ones(*shape, model.cfg.d_head)


def probes(model: Any, prompts: icl.Prompts, outputs: int) -> float:
    """``RidgeCV`` for every layer, on the targets and on shuffled ones."""
    x, y = (np.random.default_rng(0).normal(size=(len(prompts), n)) for n in (model.cfg.d_model, outputs))
    search, rows = make_pipeline(StandardScaler(), RidgeCV(np.logspace(-3, 7, 11))), len(x) * 7 // 10
    fit = once(("probe", x.shape, outputs), lambda: search.fit(x[:rows], y[:rows]).score(x[rows:], y[rows:]))
    return 2 * (len(model.blocks) + 1) * fit


def descent(prompts: icl.RegressionPrompts, count: int, transforming: bool = False) -> float:
    """One step of GD, or GD++, at one rate, batched over ``count`` prompts."""
    xs, ys = (own[:1].double().repeat_interleave(count, 0) for own in (prompts.xs, prompts.ys[..., None]))
    gram, moment = xs.mT @ xs, xs.mT @ ys

    def step() -> None:
        moment - 0.1 * (gram @ moment - moment)
        if transforming:
            gram - 0.1 * gram @ gram

    return once(("descent", xs.shape, transforming), step)


def learners(prompts: icl.RegressionPrompts, *names: str) -> float:
    """A fit of each learner to one prompt with half of its examples, as in the loop of Garg et al."""
    x, y = (own[0, : prompts.origin.shots // 2].numpy() for own in (prompts.xs, prompts.ys))
    fits = {
        "least-squares": lambda: np.linalg.lstsq(x, y),
        "ridge": lambda: Ridge(0.1, fit_intercept=False).fit(x, y),
        "lasso": lambda: Lasso(0.01, fit_intercept=False).fit(x, y),
        "neighbours": lambda: KNeighborsRegressor(2).fit(x, y).predict(x[:1]),
    }
    with warnings.catch_warnings(action="ignore"):
        return sum(once((name, x.shape), fits[name]) for name in names)


def nnsight_head(model: Any, prompts: icl.Prompts) -> float:
    """One traced pass of the Hugging Face model with a head zeroed, for all of the prompts."""
    from nnsight import NNsight

    source = unbridged(model.cfg.model_name)
    ends, wrapped = ("attention.dense", "attn.c_proj", "o_proj"), NNsight(source)
    path = next(name for name, _ in source.named_modules() if name.endswith(ends))
    projection = functools.reduce(
        lambda m, n: m[int(n)] if n.isdigit() else getattr(m, n), path.split("."), wrapped
    )

    @_per_batch
    @torch.no_grad()
    def traced(model: Any, batch: icl.Prompts) -> None:
        with wrapped.trace(
            batch.inputs, logits_to_keep=_given(model, batch)["logits_to_keep"], use_cache=False
        ):
            projection.input[torch.arange(len(batch)), batch.last, : model.cfg.d_head] = 0
            wrapped.output.logits.log_softmax(-1).save()

    with our_kernels(source):
        return traced(model, prompts)
