"""The loss of a small model on fresh tasks."""

import copy
import random
from abc import ABC, abstractmethod
from dataclasses import replace

import torch
import torch.nn.functional as F
from torch import Tensor

from interp_icl.engine.batches import Batch
from interp_icl.engine.edits import stored_edit
from interp_icl.engine.placement import Editor
from interp_icl.engine.plain import first_layer_masked, forward
from interp_icl.engine.runner import Engine
from interp_icl.models.adapter import bridged
from interp_icl.models.small import SmallTransformer
from interp_icl.prompts.core import Prompts
from interp_icl.prompts.sequences import SequenceOrigin, Sequences
from interp_icl.prompts.vectors import VectorOrigin, typed_labels
from interp_icl.training.config import TrainConfig

VALIDATION_PROMPTS = 1024
_VALIDATION_BATCH = 128


class Objective(ABC):
    """A batch depends on the config and the step alone, so a resumed run needs no random state."""

    def __init__(self, config: TrainConfig, device: torch.device) -> None:
        self.config = config
        self.network = SmallTransformer(config.model, getattr(config.task, "dim", 0), config.seed).to(device)
        self.constrain()
        prompts = self._validation_prompts()
        starts = range(0, len(prompts), _VALIDATION_BATCH)
        self.validation = [prompts[start : start + _VALIDATION_BATCH] for start in starts]
        self._edits = [stored_edit(fields) for fields in config.edits]
        if self._edits:  # edits need hook points, so they run in a bridged twin that has the same weights
            shared = {id(weight): weight for weight in self.network.parameters()}
            self._twin = bridged(copy.deepcopy(self.network, shared), "")
            Engine(self._twin).check(self.batch(0), self._edits)

    @abstractmethod
    def _validation_prompts(self) -> Prompts: ...

    @abstractmethod
    def batch(self, step: int) -> Prompts: ...

    @abstractmethod
    def losses(self, prompts: Prompts) -> Tensor:
        """[prompt]"""

    def _outputs(self, prompts: Prompts) -> tuple[Tensor, Tensor]:
        """The outputs [prompt, scored position, output] and their targets. All prompts have one layout."""
        weight = self.network.read_in.weight
        columns = prompts.scored[0].nonzero()[:, 0]
        targets = prompts.targets[:, columns].to(weight.device)
        if self._edits:
            editor = Editor(self._twin, Batch(prompts, torch.arange(len(prompts))), self._edits, [], None)
            return forward(editor, None).whole.view(len(prompts), len(columns), -1), targets
        first = prompts[0]
        inputs = prompts.inputs.to(weight if prompts.inputs.is_floating_point() else weight.device)
        with first_layer_masked(self.network.layers[0], first):
            outputs = self.network(
                inputs,
                (first.real if first.is_causal else first.visible()[:, None]).to(weight.device),
                first.positions.to(weight.device),
                logits_to_keep=columns.to(weight.device),
                lean=True,
            )
        return outputs.float(), targets

    def constrain(self) -> None:
        """Zero the pruned heads' weights and gradients, and the gradient of a frozen embedding."""
        self.network.prune(self.config.pruned)
        if self.config.frozen_embedding and (gradient := self.network.read_in.weight.grad) is not None:
            gradient.zero_()


class RegressionObjective(Objective):
    """Squared error over the task's error scale, or cross-entropy, at the scored positions."""

    def _validation_prompts(self) -> Prompts:
        config, reader = self.config, self.config.model.reader(self.config.task.dim)
        examples = config.task.sample(VALIDATION_PROMPTS, config.shots + 1, config.seed, stream="validation")
        return VectorOrigin(reader, typed_labels(examples, reader.classes), config.shots).build()

    def batch(self, step: int) -> Prompts:
        config, reader = self.config, self.config.model.reader(self.config.task.dim)
        dim, shots = config.stage(step)
        fewest = config.min_shots * shots // config.shots
        if not reader.predicts_every_example:  # one prompt then teaches one number of examples
            fewest = shots = random.Random(f"{config.seed} {step}").randint(fewest, shots)
        points = shots + config.queries
        examples = config.task.sample(
            config.batch_size, points, config.seed, stream="training", step=step, active=dim
        )
        if reader.classes:  # the mean of noisy numbers is the noiseless one, but classes have no mean
            examples = replace(examples, noiseless=examples.ys)
        origin = VectorOrigin(reader, typed_labels(examples, reader.classes), shots)
        return origin.build(also_scored=range(0 if reader.hides_own_label else fewest, shots))

    def losses(self, prompts: Prompts) -> Tensor:
        outputs, targets = self._outputs(prompts)
        if self.config.model.classes:
            return F.cross_entropy(outputs.mT, targets, reduction="none").mean(1)
        errors: Tensor = (outputs[..., 0] - targets).square().mean(1) / self.config.task.error_scale
        return errors


class TokenObjective(Objective):
    """Cross-entropy on a stream's tokens, or on the labels of pairs, from ``min_shots`` examples on."""

    def _prompts(self, sequences: Sequences) -> Prompts:
        config, pattern = self.config, self.config.task.pattern
        first = config.min_shots * len(pattern.roles)
        places = range(
            first, pattern.asking(config.shots) + 1, 1 if pattern.is_stream else len(pattern.roles)
        )
        return SequenceOrigin.of(config.task, sequences).build(places)

    def _validation_prompts(self) -> Prompts:
        config = self.config
        return self._prompts(
            config.task.sample(VALIDATION_PROMPTS, config.shots, config.seed, stream="validation")
        )

    def batch(self, step: int) -> Prompts:
        config = self.config
        return self._prompts(
            config.task.sample(config.batch_size, config.shots, config.seed, stream="training", step=step)
        )

    def losses(self, prompts: Prompts) -> Tensor:
        outputs, targets = self._outputs(prompts)
        losses = F.cross_entropy(outputs.flatten(0, 1), targets.flatten(), reduction="none").view_as(targets)
        assert isinstance(prompts.origin, SequenceOrigin)
        if (trained := prompts.origin.sequences.trained) is None:
            return losses.mean(1)
        counted = trained[:, 1:][:, prompts.scored[0]].to(losses)
        if not counted.any(1).all():
            raise ValueError(
                "The sampler's mask leaves a sequence with no token to train on, from min_shots on."
            )
        return (losses * counted).sum(1) / counted.sum(1)


def objective_of(config: TrainConfig, device: torch.device) -> Objective:
    return TokenObjective(config, device) if config.model.vocabulary else RegressionObjective(config, device)
