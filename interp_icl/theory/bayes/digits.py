"""A series of numbers written digit by digit, as in LLMTime (Gruver et al.)."""

from typing import Any

import torch
from torch import Tensor

from interp_icl.checks import whole_number
from interp_icl.prompts.core import Prompts
from interp_icl.prompts.free_text import free_text_prompts
from interp_icl.prompts.tokens import tokenizer_of


def digit_prompts(model: Any, series: Tensor, decimals: int) -> tuple[Prompts, Tensor]:
    """Prompts that score all of ``series`` [prompt, value], and each scored token's value [prompt, token].

    Values are rounded and written without their point. They are not rescaled, which would leak the future.
    A value's comma belongs to it.
    """
    scale = 10 ** whole_number("decimals", decimals, 0, 8)
    merges_digits = len(tokenizer_of(model).tokenize("1000,2012")) < 9
    gap = " " if merges_digits else ""

    def spelt(value: float) -> str:
        return "".join(gap + character for character in f"{round(value * scale)},")

    texts = ["".join(map(spelt, row)) for row in series.tolist()]
    prompts = free_text_prompts(model, [[f"{gap},", text] for text in texts])
    value_of_token = torch.zeros(len(texts), int(prompts.scored.sum(1).max()), dtype=torch.long)
    for index, text in enumerate(texts):
        tokens = prompts.origin.target_names(prompts, index)
        if len(tokens) != len(text.replace(" ", "")):
            raise ValueError("This model's tokenizer does not give each digit, sign and comma one token.")
        commas = torch.tensor([token.strip() == "," for token in tokens]).long()
        value_of_token[index, : len(tokens)] = commas.cumsum(0) - commas
    return prompts, value_of_token
