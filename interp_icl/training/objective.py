"""The loss of a small model on fresh tasks."""

import random
from dataclasses import replace

import torch
import torch.nn.functional as F
from torch import Tensor

from interp_icl.engine.plain import first_layer_masked
from interp_icl.models.small import SmallTransformer
from interp_icl.prompts.vectors import RegressionPrompts, VectorOrigin, typed_labels
from interp_icl.training.config import TrainConfig

VALIDATION_PROMPTS = 1024


class Objective:
    """A batch depends on the config and the step alone, so a resumed run needs no random state."""

    def __init__(self, config: TrainConfig, device: torch.device) -> None:
        self.network = SmallTransformer(config.model, config.task.dim, config.seed).to(device)
        self.config = config
        self.reader = self.network.reader
        self.constrain()
        examples = config.task.sample(VALIDATION_PROMPTS, config.shots + 1, config.seed, stream="validation")
        origin = VectorOrigin(self.reader, typed_labels(examples, self.reader.classes), config.shots)
        self.validation = [origin.build()[start : start + 128] for start in range(0, VALIDATION_PROMPTS, 128)]

    def batch(self, step: int) -> RegressionPrompts:
        config = self.config
        dim, shots = config.stage(step)
        fewest = config.min_shots * shots // config.shots
        if not self.reader.predicts_every_example:  # one prompt then teaches one number of examples
            fewest = shots = random.Random(f"{config.seed} {step}").randint(fewest, shots)
        points = shots + config.queries
        examples = config.task.sample(
            config.batch_size, points, config.seed, stream="training", step=step, active=dim
        )
        if self.reader.classes:  # the mean of noisy numbers is the noiseless one, but classes have no mean
            examples = replace(examples, noiseless=examples.ys)
        origin = VectorOrigin(self.reader, typed_labels(examples, self.reader.classes), shots)
        return origin.build(also_scored=range(0 if self.reader.hides_own_label else fewest, shots))

    def losses(self, prompts: RegressionPrompts) -> Tensor:
        """Squared error over the task's error scale, or cross-entropy, at the scored positions [prompt]."""
        device = self.network.read_in.weight.device
        columns = prompts.scored[0].nonzero()[:, 0]
        first = prompts[0]  # all have the same layout
        with first_layer_masked(self.network.layers[0], first):
            outputs = self.network(
                prompts.inputs.to(self.network.read_in.weight),
                (first.real if first.is_causal else first.visible()[:, None]).to(device),
                first.positions.to(device),
                logits_to_keep=columns.to(device),
            ).float()
        targets = prompts.targets[:, columns].to(device)
        if self.reader.classes:
            return F.cross_entropy(outputs.mT, targets, reduction="none").mean(1)
        return (outputs[..., 0] - targets).square().mean(1) / self.config.task.error_scale

    def constrain(self) -> None:
        """Zero the pruned heads' weights and gradients."""
        self.network.prune(self.config.pruned)
