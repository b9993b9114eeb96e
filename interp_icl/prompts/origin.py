"""What prompts were made from."""

from __future__ import annotations

from abc import ABC, abstractmethod
from typing import TYPE_CHECKING, Any, NamedTuple

from torch import Tensor

from interp_icl.prompts.choices import Alternatives, Rivalry

if TYPE_CHECKING:
    from interp_icl.prompts.core import Prompts


class Item(NamedTuple):
    """The content of one prompt: its ``(input, label)`` pairs, its query, and the right answer."""

    demonstrations: tuple[tuple[Any, Any], ...]
    query: Any
    answer: Any

    def cells(self) -> list[Any]:
        return [*(cell for pair in self.demonstrations for cell in pair), self.query, self.answer]


class Origin(ABC):
    """It shows prompts, and makes them again with a change. The defaults suit those that show no task."""

    @property
    def has_few_answers(self) -> bool:
        """Whether the answers are a few labels out of a whole vocabulary."""
        return False

    @property
    def has_rivals(self) -> bool:
        """Whether each answer is meant to be compared with given wrong ones: other labels, or a foil."""
        return self.has_few_answers

    @property
    def span_names(self) -> list[str]:
        return []

    def span(self, name: str, width: int) -> Tensor:
        """The tokens of a named span [prompt, pos]."""
        raise KeyError(name)

    @abstractmethod
    def subset(self, index: list[int]) -> Origin: ...

    @abstractmethod
    def check(self, model: Any, prompts: Prompts) -> None:
        """Refuse a model that would read these prompts as something else."""

    @abstractmethod
    def token_names(self, prompts: Prompts, index: int) -> list[str]: ...

    def selected_names(self, prompts: Prompts, selected: Tensor) -> list[str]:
        """The tokens that a mask [prompt, pos] marks as text, row by row."""
        names = []
        for index, row in enumerate(selected):
            of_prompt = self.token_names(prompts, index)
            names += [of_prompt[position] for position in row.nonzero()[:, 0].tolist()]
        return names

    def output_names(self, ids: Tensor) -> list[str]:
        """The tokens or the classes with these numbers, as text."""
        return [str(output) for output in ids.tolist()]

    @abstractmethod
    def target_names(self, prompts: Prompts, index: int) -> list[str]: ...

    @abstractmethod
    def contents(self, prompts: Prompts) -> list[Item]: ...

    @abstractmethod
    def questions(self, prompts: Prompts) -> list[bytes]:
        """What each prompt asks, in a form that is equal between sets of prompts."""

    def pairing(self, prompts: Prompts) -> list[bytes]:
        """For each prompt, what it has in common with its versions for another control or another model."""
        return self.questions(prompts)

    def identity(self) -> Any:
        """Whatever a job's values depend on, beyond the prompts' tensors."""
        return None

    def control(self, kind: str, seed: int) -> Prompts:
        raise ValueError(f"Prompts without demonstrations have no {kind} version.")

    def cut(self, shots: int, ask_next: bool) -> Prompts:
        return self.control("shorter" if shots else "zero-shot", 0)

    def reordered(self, order: list[int]) -> Prompts:
        return self.control("reordered", 0)

    def partly_wrong(self, share: float, seed: int) -> Prompts:
        raise _only_pairs("A share of wrong labels")

    def with_symbols(self, seed: int) -> Prompts:
        raise _only_pairs("Giving symbols for labels")

    def with_query(self, query: str) -> Prompts:
        raise _only_pairs("Asking another query, as calibration does,")

    def place_free(self, prompts: Prompts) -> Prompts:
        return prompts

    def task_ids(self) -> Tensor | None:
        """Equal for prompts of the same task, if there are several tasks."""
        return None

    def mixed_tasks(self) -> tuple[Tensor, list[str]] | None:
        """For prompts from ``mixed_prompts``, each one's task, and the tasks' names."""
        return None

    @abstractmethod
    def repeating(self, model: Any, like: Prompts, seed: int) -> tuple[Prompts, Tensor]:
        """Prompts that repeat themselves, and the tokens at which a head could copy [prompt, pos]."""

    @abstractmethod
    def copied(self, prompts: Prompts) -> Tensor:
        """In such prompts, the keys that each token would copy from [prompt, pos or 1, key pos]."""

    @abstractmethod
    def answering(self, prompts: Prompts, source: Prompts) -> Prompts:
        """These prompts, to be scored on the answers of ``source``."""

    def choices(self) -> Rivalry:
        raise ValueError(
            "This metric compares the answer with given wrong ones. Pass foils= when making the prompts, or "
            "use logprob or accuracy."
        )

    def alternatives(self) -> Alternatives | None:
        """The other right answers, if any prompt has several."""
        return None


def _only_pairs(what: str) -> ValueError:
    return ValueError(f"{what} takes prompts that were made from pairs of text.")
