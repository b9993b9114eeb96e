"""A model is trusted with the fast path, or with a mask, only after a test on that model."""

import sys
from dataclasses import replace
from typing import Any
from weakref import WeakKeyDictionary

import numpy as np
import torch
from torch import nn

from interp_icl.engine.batches import Batch, Reads
from interp_icl.engine.borrowing import evaluating, fused_forwards, replaced, unhooked
from interp_icl.engine.edits import Edit
from interp_icl.engine.fast.layers import run_fast
from interp_icl.engine.placement import Editor
from interp_icl.engine.plain import forward, scored_logits
from interp_icl.models.agreement import TOLERANCE, distance
from interp_icl.models.anatomy import head_counts, hf_config, weight_like, windows
from interp_icl.models.small import SmallTransformer
from interp_icl.prompts.core import Prompts, Role
from interp_icl.prompts.schemes import kept_tokens
from interp_icl.prompts.tokens import TokenOrigin, Tokens, stack

_LONGEST = 600
_EARLY_TOLERANCE = 0.03
_ENDS = 64  # the tokens at each end of a prompt that a short check keeps
_UNLIMITED_RANGE = ("gpt2", "gpt_neox", "gptj", "llama", "qwen2", "qwen3")

_honours: WeakKeyDictionary[nn.Module, bool] = WeakKeyDictionary()
_verdicts: WeakKeyDictionary[nn.Module, dict[Any, tuple[int, str | None]]] = WeakKeyDictionary()


def fast_path_problem(model: Any, modules: list[nn.Module], prompts: Prompts) -> str | None:
    """Why the fast path cannot be used, or None.

    The check uses the longest prompt and is repeated for longer ones, so that it also catches a limit on
    attention's range that the model's config does not declare. Where there can be none, a short one will do.
    """
    if prompts.reach is not None:  # prompts are joined into trees only after they have passed
        return None
    state = (
        weight_like(model).dtype,
        model.compatibility_mode,
        prompts.settings.get("scheme"),
        prompts.is_causal,
    )
    verdicts, lengths = _verdicts.setdefault(model, {}), prompts.lengths
    checked, problem = verdicts.get(state, (0, None))
    if problem is None and checked < int(lengths.max()):
        longest, covers = prompts[int(lengths.argmax())], int(lengths.max())
        shots, keep = int(longest.shots), longest.real
        if _has_unlimited_range(model):
            keep = keep & (longest.demos < 2)
            from_start, from_end = keep.cumsum(1), keep.flip(1).cumsum(1).flip(1)
            keep, covers = keep & (from_start.minimum(from_end) <= _ENDS), sys.maxsize
        elif prompts.rule and covers > _LONGEST:  # the plain way is quadratic in memory
            keep = keep & (longest.demos < shots * _LONGEST // covers)
        if longest.mask is None and not torch.equal(keep, longest.real):
            longest = kept_tokens(longest, keep, longest.sides)
        problem = _compare(model, modules, longest)
        verdicts[state] = covers, problem
    return problem


def _has_unlimited_range(model: Any) -> bool:
    known = getattr(hf_config(model), "model_type", None) in _UNLIMITED_RANGE
    return isinstance(model.original_model, SmallTransformer) or (known and not any(windows(model)))


def _compare(model: Any, modules: list[nn.Module], prompt: Prompts) -> str | None:
    final = prompt.scored & (prompt.scored.cumsum(1) == prompt.scored.sum())
    batch = Batch(replace(prompt, scored=final), torch.tensor([0]))
    edit = Edit("attn_out", 0, positions=final, operation="scale", value=0.5)
    name, dtype = model.cfg.architecture, weight_like(model).dtype
    if not all(head_counts(model)):
        return f"some layers of {name} mix tokens without attention"
    # Half precision leaves the logits so uncertain that another kind of attention could pass. So the heads
    # of the first layers are compared too, before rounding has built up.
    early = Reads([("z", layer) for layer in range(len(model.blocks))[:2]], "all", lambda *_: None)
    editors = [Editor(model, batch, [], [[edit]], early if dtype.itemsize < 4 else None) for _ in range(2)]
    try:
        with replaced(fused_forwards(modules)):
            run = run_fast(editors[0], lambda _: None, chunk_rows=1, output_rows=1)
            fast = [outputs for _, outputs in run][-1].whole
    except Exception as error:  # whatever an unforeseen architecture raises, the plain way still works
        return f"the fast path cannot run {name} ({type(error).__name__}: {error})"
    plain = forward(editors[1], range(1)).whole
    if editors[1].reads:
        forward(editors[1], None)
    for place, heads in editors[1].kept.items():
        gap = float((editors[0].kept[place].float() - heads.float()).norm() / heads.float().norm())
        if gap > _EARLY_TOLERANCE:
            return f"the fast path's heads differ from {name}'s own by {gap:.1e} (relative)"
    if (gap := distance(fast, plain)) > TOLERANCE[dtype]:
        return f"the fast path differs from {name}'s own forward pass by {gap:.1e} (relative)"
    return None


def honours_masks(model: Any) -> bool:
    """Whether the output is the same when tokens, positions and mask are all reversed."""
    if (config := hf_config(model)) is None:
        return True
    inner = model.original_model
    if inner not in _honours:
        tokens = Tokens(
            np.arange(9) * 7 % config.vocab_size, np.array([Role.TEXT] * 8 + [Role.ANSWER]), np.full(9, -1)
        )
        usual = stack([tokens], [0], TokenOrigin(None), 8, {})
        turned = {name: getattr(usual, name).flip(1) for name in ("inputs", "positions", "scored")}
        with evaluating(modules := list(inner.modules())), unhooked(modules):
            expected = scored_logits(model, usual).float()
            try:
                found = scored_logits(
                    model, replace(usual, **turned, mask=usual.visible().flip(1, 2))
                ).float()
                _honours[inner] = distance(found, expected) <= TOLERANCE[weight_like(model).dtype]
            except (ValueError, RuntimeError, TypeError):  # some cannot take a full mask at all
                _honours[inner] = False
    return _honours[inner]


def require_masks(model: Any, prompts: Prompts) -> None:
    """Refuse a language model that would ignore the prompts' mask or positions."""
    in_order = (prompts.positions == torch.arange(prompts.roles.shape[1]))[prompts.real].all()
    if not ((prompts.is_causal and in_order) or honours_masks(model)):
        raise ValueError(
            f"{type(model.original_model).__name__} does not honour an attention mask and position ids, so "
            f"it cannot run under the {prompts.settings.get('scheme', 'given')} scheme. Only causal prompts "
            "work on it."
        )
