"""What does the model write?"""

from typing import Unpack

from transformer_lens import TransformerBridge

from interp_icl.checks import whole_number
from interp_icl.engine.calls import RunOptions, analysis
from interp_icl.engine.decoding import generated
from interp_icl.engine.runner import Engine
from interp_icl.models.anatomy import stop_tokens
from interp_icl.prompts.core import Prompts
from interp_icl.prompts.tokens import written

MAX_TOKENS = 256


@analysis
def generate(
    model: TransformerBridge, prompts: Prompts, tokens: int = 8, **options: Unpack[RunOptions]
) -> list[str]:
    """Continue each prompt greedily from its last token, under any open edits, up to a stop token."""
    count = whole_number("tokens", tokens, 1, MAX_TOKENS)
    return written(model, generated(Engine(model, **options), prompts, count), stop_tokens(model))
