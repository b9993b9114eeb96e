"""Does a new architecture work, and for which analyses?"""

from collections.abc import Callable
from functools import partial
from typing import Any

import torch
from torch import Tensor

from interp_icl.engine.edits import Edit
from interp_icl.engine.readouts import EACH_OUTPUT
from interp_icl.engine.runner import Engine
from interp_icl.engine.sites import SITES, layers_with
from interp_icl.methods.circuits.attribution import attribute_logits
from interp_icl.methods.circuits.flow import knock_out
from interp_icl.methods.heads.ablation import estimate_heads
from interp_icl.methods.heads.attention import attention_patterns
from interp_icl.methods.probes.layers import hidden_states
from interp_icl.methods.scoring.evaluation import evaluate
from interp_icl.methods.scoring.generation import generate
from interp_icl.models.agreement import TOLERANCE, distance
from interp_icl.models.anatomy import UnsupportedError, head_counts, hf_config, weight_like
from interp_icl.models.loading import load_model
from interp_icl.prompts.core import Prompts
from interp_icl.prompts.vectors import reader_of
from interp_icl.results.support import FAITHFUL, FAST, HOOKS, Support
from interp_icl.tasks.regression import RegressionTask
from interp_icl.tasks.text import TextTask
from interp_icl.tasks.tokens.sampled import SampledSequences
from interp_icl.theory.descent.tuning_comparison import fine_tuned
from interp_icl.theory.dual.models import dual_model


def check_model(model: Any, **loading: Any) -> Support:
    """Test that a model's hooks are live and its fast path is exact, and try each kind of analysis.

    Args:
        model: A bridge, or a source for ``load_model``, which then takes the keywords. Only a source can be
            compared with Hugging Face's own forward pass.
    """
    problems: dict[str, str | None] = {}
    if loading or not hasattr(model, "original_model"):
        model = load_model(model, **loading)  # refuses a bridge that differs from its source
        if hf_config(model):
            problems[FAITHFUL] = None
    engine = Engine(model, progress=False)
    plain = Engine(model, fast=False, progress=False)
    prompts = _examples(model)
    with_heads = [layer for layer, count in enumerate(head_counts(model)) if count] or [0]
    layers = sorted({*with_heads[:2], with_heads[-1]})
    tried = {site: _among(layers, model, site) for site in SITES}
    sites = [site for site in SITES if tried[site]]
    changes = torch.full((len(sites), len(layers)), torch.nan)
    gaps = [0.0]

    def outputs(runner: Engine, site: str, positions: str, factor: float) -> Tensor:
        """With no edit, and with the site scaled in each layer in turn."""
        edits = [
            Edit(site, layer, positions=positions, operation="scale", value=factor) for layer in tried[site]
        ]
        return runner.score(prompts[0], [[edit] for edit in edits], EACH_OUTPUT)

    def try_editing(site: str) -> None:
        intact, *negated = outputs(plain, site, "all", -1.0)  # no other factor gets through a norm
        row = changes[sites.index(site)]
        for layer, edited in zip(tried[site], negated, strict=True):
            row[layers.index(layer)] = distance(edited, intact)
        if (row == 0).any():
            raise ValueError("an edit there does not change the output.")
        if not SITES[site].has_keys:
            fast, slow = (outputs(runner, site, "query", 0.5) for runner in (engine, plain))
            gaps.extend(map(distance, fast, slow))

    for site in sites:
        problems[HOOKS if site == "z" else f"{site} can be edited"] = _problem(partial(try_editing, site))
    problems[FAST] = _fast_path_problem(engine, prompts, max(gaps))
    problems |= {name: _problem(use) for name, use in _uses(model, prompts, layers[0]).items()}
    return Support(
        problems=problems,
        changes=changes,
        sites=sites,
        layers=layers,
        settings={"fast path distance": max(gaps)} | engine.describe(prompts),
    )


def _examples(model: Any) -> Prompts:
    if model.tokenizer is not None:
        return TextTask.builtin("antonym").prompts(model, n=2, shots=3)
    if model.original_model.reader is None:
        size = model.cfg.d_vocab
        return SampledSequences(lambda rng, *shape: rng.integers(size, size=shape), size).prompts(model, 2, 8)
    reader = reader_of(model)
    task = RegressionTask("concepts" if reader.classes else "linear", reader.dim, pool=2)
    return task.prompts(model, n=2, shots=3)


def _among(layers: list[int], model: Any, site: str) -> list[int]:
    """Those of the layers that have a site. To lack one is no fault, unless it is the heads' outputs."""
    try:
        having = layers_with(model, site)
    except UnsupportedError:
        having = []
    return layers if site == "z" else [layer for layer in layers if layer in having]


def _fast_path_problem(engine: Engine, prompts: Prompts, gap: float) -> str | None:
    if reason := engine.obstacle(prompts, [], None):
        return f"{reason}."
    if gap <= TOLERANCE[weight_like(engine.model).dtype]:
        return None
    return f"under some edit they differ by {gap:.1e} (relative). Try float32."


def _problem(attempt: Callable[[], Any]) -> str | None:
    try:
        attempt()
    except Exception as error:  # an unforeseen architecture may raise anything
        return str(error) if isinstance(error, ValueError) else f"{type(error).__name__}: {error}"
    return None


def _uses(model: Any, prompts: Prompts, layer: int) -> dict[str, Callable[[], Any]]:
    """The smallest call of each kind of analysis."""
    heads = [(layer, 0)]
    uses: dict[str, Callable[[], Any]] = {
        "probes and concept vectors": lambda: hidden_states(model, prompts),
        "estimates from gradients": lambda: estimate_heads(
            model, prompts, heads=heads, check=0, method="zero"
        ),
        "attention patterns": lambda: attention_patterns(model, prompts, heads),
        "attention knockout": lambda: knock_out(model, prompts, [("query", "labels")]),
        "direct attribution": lambda: attribute_logits(model, prompts),
        "dual models": lambda: dual_model(model, prompts, layer),
        "dual models through the MLP": lambda: dual_model(model, prompts, layer, through_mlp=True),
        "order-invariant schemes": lambda: evaluate(model, prompts, scheme="invicl"),
    }
    for_text: dict[str, Callable[[], Any]] = {
        "comparison with fine-tuning": lambda: fine_tuned(model, prompts, 1e-4),
        "generation": lambda: generate(model, prompts, 2),
        "chat prompts": lambda: TextTask.builtin("antonym").prompts(model, 1, 1, chat=True),
    }
    return uses | for_text if model.tokenizer is not None else uses
