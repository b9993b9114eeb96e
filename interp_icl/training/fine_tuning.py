"""Fine-tune a pretrained model on many tasks under a scheme, as in MetaICL."""

import json
import random
from dataclasses import asdict, field
from itertools import cycle, islice
from pathlib import Path
from typing import Annotated, Any

import torch
import torch.nn.functional as F
from pydantic import BeforeValidator, Field
from torch import Tensor

from interp_icl.engine.fast.selfcheck import require_masks
from interp_icl.engine.plain import scored_logits
from interp_icl.models.tunable import Tunable
from interp_icl.prompts.core import Prompts
from interp_icl.prompts.schemes import named_scheme
from interp_icl.prompts.templates import DEFAULT_TEMPLATE, Format
from interp_icl.prompts.text import Item, text_prompts
from interp_icl.settings import Int, PositiveInt, settings_class
from interp_icl.tasks.drawing import Pool, draw_items
from interp_icl.tasks.splits import pair_groups
from interp_icl.tasks.text import TextTask
from interp_icl.training.config import BatchSize, OptimizerConfig, Schedule

_VALIDATION_PROMPTS = 32
_VALIDATION_SHARE = 10  # one pair in this many


def _pairs_by_name(tasks: Any) -> Any:
    if not isinstance(tasks, list | tuple):
        return tasks
    pairs = {}
    for given in tasks:
        task = given if isinstance(given, TextTask) else TextTask.named(str(given))
        if task.name in pairs:
            raise ValueError(f"In tasks, two tasks have the same name, {task.name!r}.")
        pairs[task.name] = task.pairs
    return pairs


@settings_class
class FineTuneConfig(Schedule):
    """A fine-tuning run's settings. The loss is on the answer only.

    Attributes:
        base: A Hugging Face id or a model folder.
        tasks: A list of ``TextTask``, pair files or built-in names. The run stores their pairs.
        lora: The rank of adapters on every linear layer; 0 tunes all weights.
    """

    base: str = ""
    tasks: Annotated[dict[str, tuple[tuple[str, str], ...]], BeforeValidator(_pairs_by_name)] = field(
        default_factory=dict
    )
    scheme: str = "causal"
    lora: Annotated[Int, Field(ge=0, le=4096)] = 0
    template: str = DEFAULT_TEMPLATE
    revision: str | None = None
    optimizer: OptimizerConfig = field(default_factory=lambda: OptimizerConfig("adamw", 1e-4, warmup=10))
    steps: PositiveInt = 500
    batch_size: BatchSize = 8
    shots: PositiveInt = 8

    def __post_init__(self) -> None:
        named_scheme(self.scheme)
        Format(self.template).for_inputs(["x"])
        if not self.base or not self.tasks:
            raise ValueError("Fine-tuning needs base, the pretrained model, and a list of tasks.")
        if (folder := Path(self.base).expanduser()).is_dir():  # so that the run opens from anywhere
            object.__setattr__(self, "base", str(folder.resolve()))
        for name, pairs in self.tasks.items():
            if len(pair_groups(TextTask(pairs).pairs, 0)) < 2 * self.shots + 2:
                raise ValueError(f"Too few pairs: {name!r} needs at least {2 * self.shots + 2}.")

    def to_dict(self) -> dict[str, Any]:
        return dict(json.loads(json.dumps(asdict(self))))


class LanguageObjective:
    """A batch depends on the config and the step alone. Validation asks pairs that are never trained on."""

    def __init__(self, config: FineTuneConfig, device: torch.device) -> None:
        self.config = config
        self.model = Tunable(config.base, config.revision, config.lora, config.seed)
        self.network = self.model.original_model.to(device)
        rng = random.Random(config.seed)
        self.pools = []
        held = []
        for pairs in config.tasks.values():
            groups = pair_groups(pairs, config.seed)
            cut = max(1, len(groups) // _VALIDATION_SHARE)
            held.append([pair for group in groups[:cut] for pair in group])
            self.pools.append(Pool([pair for group in groups[cut:] for pair in group]))
        in_turn = islice(cycle(zip(held, self.pools, strict=True)), _VALIDATION_PROMPTS)
        items = [draw_items(asked, shown, 1, config.shots, rng)[0] for asked, shown in in_turn]
        size = config.batch_size
        self.validation = [self._prompts(items[start : start + size]) for start in range(0, len(items), size)]
        require_masks(self.model, self.validation[0])

    def _prompts(self, items: list[Item]) -> Prompts:
        return text_prompts(self.model, items, template=self.config.template).under(self.config.scheme)

    def batch(self, step: int) -> Prompts:
        rng = random.Random(f"{self.config.seed} {step}")
        pools = rng.choices(self.pools, k=self.config.batch_size)
        return self._prompts([draw_items(pool.pairs, pool, 1, self.config.shots, rng)[0] for pool in pools])

    def losses(self, prompts: Prompts) -> Tensor:
        """The answer's negative log-probability, over its number of tokens [prompt]."""
        logits = scored_logits(self.model, prompts).float()
        targets = prompts.targets[prompts.scored].to(logits.device)
        token_losses = F.cross_entropy(logits, targets, reduction="none")
        return torch.stack([answer.mean() for answer in token_losses.split(prompts.scored.sum(1).tolist())])

    def constrain(self) -> None:
        """Nothing is pruned."""
