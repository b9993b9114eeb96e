"""What does the model write?"""

from typing import Any, Unpack

import torch

from interp_icl.checks import whole_number
from interp_icl.engine.metrics import NEXT_TOKEN
from interp_icl.engine.sweep import Engine, RunOptions
from interp_icl.prompts.core import Prompts
from interp_icl.prompts.tokens import continued, written

MAX_TOKENS = 256


def generate(model: Any, prompts: Prompts, tokens: int = 8, **options: Unpack[RunOptions]) -> list[str]:
    """Continue each prompt greedily from its last token, under any open edits, up to an end-of-text token.

    Every new token takes a pass over the whole prompt.
    """
    engine, new = Engine(model, **options), torch.empty(len(prompts), 0, dtype=torch.long)
    for _ in range(whole_number("tokens", tokens, 1, MAX_TOKENS)):
        new = torch.cat([new, engine.score(continued(prompts, new), [], NEXT_TOKEN).T], 1)
    return written(model, new)
