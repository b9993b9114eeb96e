"""The fast path is trusted with a model only after it has reproduced that model's own forward pass."""

from dataclasses import replace
from typing import Any
from weakref import WeakKeyDictionary

import torch
from torch import nn

from interp_icl.engine.borrowing import fused_forwards, replaced
from interp_icl.engine.edits import Edit
from interp_icl.engine.fast import run_fast
from interp_icl.engine.placement import Batch, Editor
from interp_icl.engine.plain import forward
from interp_icl.models.anatomy import weight_like
from interp_icl.prompts.core import Prompts

# Distance between the two outputs, relative to their spread.
_TOLERANCE = {torch.float64: 1e-5, torch.float32: 1e-3, torch.float16: 2e-2, torch.bfloat16: 1e-1}

_verdicts: WeakKeyDictionary[nn.Module, dict[Any, tuple[int, str | None]]] = WeakKeyDictionary()


def fast_path_problem(model: Any, modules: list[nn.Module], prompts: Prompts) -> str | None:
    """Why the fast path cannot be used, or None.

    The check uses the longest prompt and is repeated for longer ones, so that it also catches a limit on
    attention's range that the model's config does not declare.
    """
    state = (
        weight_like(model).dtype,
        model.compatibility_mode,
        prompts.settings.get("scheme"),
        prompts.mask is None,
    )
    verdicts, lengths = _verdicts.setdefault(model, {}), prompts.lengths
    checked, problem = verdicts.get(state, (0, None))
    if problem is None and checked < int(lengths.max()):
        problem = _compare(model, modules, prompts[int(lengths.argmax())])
        verdicts[state] = int(lengths.max()), problem
    return problem


def _compare(model: Any, modules: list[nn.Module], prompt: Prompts) -> str | None:
    final = prompt.scored & (prompt.scored.cumsum(1) == prompt.scored.sum())
    batch = Batch(replace(prompt, scored=final), torch.tensor([0]))
    edit = Edit("attn_out", 0, positions=final, operation="scale", value=0.5)
    name = model.cfg.architecture
    try:
        with replaced(fused_forwards(modules)):
            run = run_fast(
                Editor(model, batch, [], [[edit]], None), lambda _: None, chunk_rows=1, output_rows=1
            )
            fast = [outputs for _, outputs in run][-1].whole
    except Exception as error:  # whatever an unforeseen architecture raises, the plain way still works
        return f"the fast path cannot run {name} ({type(error).__name__}: {error})"
    plain = forward(Editor(model, batch, [], [[edit]], None), range(1)).whole
    if plain.shape[-1] > 1:  # logits mean the same after a shift
        fast, plain = fast - fast.mean(), plain - plain.mean()
    error_size, size = (fast - plain).norm(), plain.norm().clamp(min=1)
    if error_size > _TOLERANCE[weight_like(model).dtype] * size or not torch.equal(
        fast.isnan(), plain.isnan()
    ):
        return f"the fast path differs from {name}'s own forward pass by {error_size / size:.1e} (relative)"
    return None
