"""Does the model predict a text better once it has read more of it?"""

import random
from collections.abc import Iterable
from dataclasses import replace
from typing import NamedTuple, Unpack

import torch
import torch.nn.functional as F
from torch import Tensor
from transformer_lens import TransformerBridge

from interp_icl.checks import whole_number
from interp_icl.engine.calls import RunOptions, analysis
from interp_icl.engine.metrics import TOKEN_LOGPROB, Metric
from interp_icl.engine.runner import Engine
from interp_icl.prompts.core import MAX_PROMPTS, Prompts, check_context
from interp_icl.prompts.tokens import bos_id, token_prompts, tokenizer_of
from interp_icl.results.scores import Comparison


class Span(NamedTuple):
    """The two tokens whose losses are compared, counted from 1, and how many around each count."""

    early: int = 50
    late: int = 500
    window: int = 21

    def checked(self) -> "Span":
        window = whole_number("window", self.window, 1)
        early = whole_number("early", self.early, window // 2 + 2)
        return Span(early, whole_number("late", self.late, early + window), window)

    def around(self, token: int) -> range:
        """Places in a passage, from 0."""
        start = token - 1 - self.window // 2
        return range(start, start + self.window)


def _late_minus_early(logits: Tensor, targets: Tensor) -> Tensor:
    early, late = F.cross_entropy(logits, targets, reduction="none").view(2, -1).mean(1)
    return late - early


ICL_SCORE = Metric(_late_minus_early, lower_is_better=True, smallest_effect=0.01, name="ICL score")
"""For the prompts that ``scored_passages`` makes."""


@analysis
def icl_score(
    model: TransformerBridge,
    texts: str | Iterable[str],
    *,
    early: int = 50,
    late: int = 500,
    window: int = 21,
    n: int = 64,
    seed: int = 0,
    **options: Unpack[RunOptions],
) -> Comparison:
    """The loss at a late token of your text minus that at an early one (Olsson et al., 2022).

    It is negative if a longer context helps. In the control, the late token keeps only as much of its own
    passage as the early one has, and the rest of its context comes from another passage.

    Args:
        texts: One text or several. They are cut into passages that end just after the late token.
        window: Each loss is the mean over this many tokens around its own, since single tokens vary widely.
        n: The most passages. If there are more, they are drawn at random.
    """
    engine = Engine(model, **options)
    span = Span(early, late, window).checked()
    own = passages(model, texts, span, n, seed)
    borrowed = span.late - span.early
    spliced = torch.cat([own.roll(1, 0)[:, :borrowed], own[:, borrowed:]], 1)
    prompts, control = (scored_passages(model, tokens, span) for tokens in (own, spliced))
    (early_loss, late_loss), (_, control_loss) = (
        -engine.sweep(version, [], TOKEN_LOGPROB)[0].unflatten(0, (2, -1)).mean(1)
        for version in (prompts, control)
    )
    late_losses = torch.stack([late_loss, control_loss])
    conditions = ["the whole passage", "its start from another passage"]
    return Comparison(
        values=torch.stack([late_losses - early_loss, early_loss.expand(2, -1), late_losses]),
        measures=[ICL_SCORE.name, f"loss at token {span.early}", f"loss at token {span.late}"],
        conditions=conditions,
        base=conditions[0],
        heading="Does a longer context help?",
        explanation="The ICL score is the late loss minus the early one, in nats, and is negative if context "
        f"helps. In the second row, the first {borrowed} tokens come from another passage. A score that "
        "stays then is not owed to what this passage said there.",
        queries=prompts.queries,
        settings=span._asdict() | {"seed": seed, "over": f"{len(own)} passages"} | engine.describe(prompts),
    )


def passages(model: TransformerBridge, texts: str | Iterable[str], span: Span, n: int, seed: int) -> Tensor:
    """Up to ``n`` distinct stretches of the texts that do not overlap, in a random order [passage, token]."""
    listed = list(texts) if isinstance(texts, Iterable) and not isinstance(texts, str) else [texts]
    if not listed or not all(isinstance(text, str) for text in listed):
        raise ValueError(
            "texts must be a string or a list of strings. Read a file with Path(...).read_text()."
        )
    length = span.around(span.late).stop
    check_context(length, model.cfg.n_ctx, "A passage")
    encoded = tokenizer_of(model)(listed, add_special_tokens=False, split_special_tokens=True, verbose=False)
    found = dict.fromkeys(
        tuple(tokens[start : start + length])
        for tokens in encoded["input_ids"]
        for start in range(0, len(tokens) - length + 1, length)
    )
    if len(found) < 2:
        raise ValueError(
            f"The ICL score takes at least 2 different passages of {length} tokens, and the texts give "
            f"{len(found)}. The longest has {max(map(len, encoded['input_ids']))} tokens. Give more, or "
            "lower late=."
        )
    count = min(whole_number("n", n, 2, MAX_PROMPTS), len(found))
    return torch.tensor(random.Random(seed).sample(list(found), count))


def scored_passages(model: TransformerBridge, tokens: Tensor, span: Span) -> Prompts:
    """Prompts of passages [passage, token], after any BOS, that are scored around both tokens of the span."""
    targets = torch.zeros_like(tokens, dtype=torch.bool)
    targets[:, [*span.around(span.early), *span.around(span.late)]] = True
    if (bos := bos_id(model.tokenizer)) is not None:
        tokens, targets = F.pad(tokens, (1, 0), value=bos), F.pad(targets, (1, 0))
    return replace(token_prompts(model, list(tokens), list(targets)), settings={"task": "passages of text"})
