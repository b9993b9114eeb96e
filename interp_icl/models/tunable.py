"""A pretrained language model, not bridged, for fine-tuning."""

from types import SimpleNamespace
from typing import Any

import torch
from transformers import AutoTokenizer

from interp_icl.models.pretrained import peft, pretrained


class Tunable:
    """Has what prompts and a plain pass need of a bridge. With a ``lora`` rank, only adapters learn."""

    def __init__(self, base: str, revision: str | None, lora: int, seed: int = 0) -> None:
        with torch.random.fork_rng(devices=[]):
            torch.default_generator.manual_seed(seed)
            model = pretrained(base, revision, torch.float32)
            self._adapted = _with_adapters(model, lora) if lora else None
        self.original_model = model.eval()  # dropout would need a random state to resume from
        self.tokenizer = AutoTokenizer.from_pretrained(base, revision=revision)
        config = model.config
        self.cfg = SimpleNamespace(n_ctx=getattr(config, "max_position_embeddings", 2048))
        lists = (module for module in model.modules() if isinstance(module, torch.nn.ModuleList))
        self.blocks = next(layers for layers in lists if len(layers) == config.num_hidden_layers)

    def merged(self) -> Any:
        """The Hugging Face model, with any adapters folded into its weights."""
        model = self.original_model if self._adapted is None else self._adapted.merge_and_unload()
        return model.requires_grad_()


def _with_adapters(model: Any, rank: int) -> Any:
    transposed = any(type(module).__name__ == "Conv1D" for module in model.modules())
    config = peft().LoraConfig(
        r=rank, lora_alpha=rank, target_modules="all-linear", fan_in_fan_out=transposed
    )
    return peft().get_peft_model(model, config)
