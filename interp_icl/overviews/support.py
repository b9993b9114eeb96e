"""Does a new architecture work, and for which analyses?"""

from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor

from interp_icl.engine.edits import Edit
from interp_icl.engine.readouts import EACH_OUTPUT
from interp_icl.engine.runner import Engine
from interp_icl.engine.sites import SITES
from interp_icl.methods.circuits.attribution import attribute_logits
from interp_icl.methods.circuits.interventions import knock_out
from interp_icl.methods.heads.ablation import estimate_heads
from interp_icl.methods.heads.attention import attention_patterns
from interp_icl.methods.probes.layers import hidden_states
from interp_icl.methods.scoring.evaluation import evaluate
from interp_icl.methods.scoring.generation import generate
from interp_icl.models.agreement import TOLERANCE, distance
from interp_icl.models.anatomy import head_counts, hf_config, weight_like
from interp_icl.models.loading import load_model
from interp_icl.prompts.core import Prompts
from interp_icl.prompts.vectors import reader_of
from interp_icl.results.support import FAITHFUL, FAST, HOOKS, Support
from interp_icl.tasks.regression import RegressionTask
from interp_icl.tasks.text import TextTask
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
        problems |= {FAITHFUL: None} if hf_config(model) else {}
    engine, plain = Engine(model, progress=False), Engine(model, fast=False, progress=False)
    text = model.tokenizer is not None
    prompts = TextTask.builtin("antonym").prompts(model, 2, 3) if text else _examples(model)
    having = [layer for layer, count in enumerate(head_counts(model)) if count] or [0]
    layers = sorted({*having[:2], having[-1]})

    changes, gaps = torch.full((len(SITES), len(layers)), torch.nan), [0.0]
    for row, site in enumerate(SITES):

        def negate(row: int = row, site: str = site) -> None:
            # Negation, unlike other factors, gets through a norm.
            variants = [[Edit(site, layer, None, "all", "scale", -1.0)] for layer in layers]
            found = _outputs(plain, prompts, variants)
            changes[row] = torch.tensor([distance(own, found[0]) for own in found[1:]])
            if not changes[row].all():
                raise ValueError("an edit there does not change the output.")
            if not SITES[site].has_keys:
                halved = [[Edit(site, layer, None, "query", "scale", 0.5)] for layer in layers]
                gaps.extend(map(distance, *(_outputs(own, prompts, halved) for own in (engine, plain))))

        problems[HOOKS if site == "z" else f"{site} can be edited"] = _problem(negate)
    problems[FAST] = None
    with engine.borrowed(prompts, []):
        if reason := engine.obstacle(prompts, [], None):
            problems[FAST] = f"{reason}."
        elif not max(gaps) <= TOLERANCE[weight_like(model).dtype]:
            problems[FAST] = f"under some edit they differ by {max(gaps):.1e} (relative). Try float32."
    problems |= {name: _problem(use) for name, use in _uses(model, prompts, layers[0], text).items()}
    return Support(
        problems=problems,
        changes=changes,
        sites=list(SITES),
        layers=layers,
        settings={"fast path distance": max(gaps)} | engine.describe(prompts),
    )


def _examples(model: Any) -> Prompts:
    reader = reader_of(model)
    return RegressionTask("concepts" if reader.classes else "linear", reader.dim, pool=2).prompts(model, 2, 3)


def _outputs(engine: Engine, prompts: Prompts, variants: list[list[Edit]]) -> Tensor:
    return engine.score(prompts[0], variants, EACH_OUTPUT)


def _problem(attempt: Callable[[], Any]) -> str | None:
    try:
        attempt()
    except Exception as error:  # an unforeseen architecture may raise anything
        return str(error) if isinstance(error, ValueError) else f"{type(error).__name__}: {error}"
    return None


def _uses(model: Any, prompts: Prompts, layer: int, text: bool) -> dict[str, Callable[[], Any]]:
    given, head = (model, prompts), [(layer, 0)]
    uses: dict[str, Callable[[], Any]] = {
        "probes and concept vectors": lambda: hidden_states(*given),
        "estimates from gradients": lambda: estimate_heads(*given, heads=head, check=0, method="zero"),
        "attention patterns": lambda: attention_patterns(*given, head),
        "attention knockout": lambda: knock_out(*given, [("query", "labels")]),
        "direct attribution": lambda: attribute_logits(*given),
        "dual models": lambda: dual_model(*given, layer),
        "dual models through the MLP": lambda: dual_model(*given, layer, through_mlp=True),
        "order-invariant schemes": lambda: evaluate(*given, scheme="invicl"),
    }
    for_text: dict[str, Callable[[], Any]] = {
        "comparison with fine-tuning": lambda: fine_tuned(*given, 1e-4),
        "generation": lambda: generate(*given, 2),
        "chat prompts": lambda: TextTask.builtin("antonym").prompts(model, 1, 1, chat=True),
    }
    return uses | for_text if text else uses
