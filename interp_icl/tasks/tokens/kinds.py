"""The token task that a config names."""

from typing import Any

from interp_icl.checks import one_of
from interp_icl.settings import from_dict
from interp_icl.tasks.tokens.hidden import HiddenMarkovMixture
from interp_icl.tasks.tokens.items import ItemLabelPairs
from interp_icl.tasks.tokens.markov import MarkovChains
from interp_icl.tasks.tokens.sampled import SampledSequences
from interp_icl.tasks.tokens.task import TokenTask

_TASKS: list[type[TokenTask]] = [MarkovChains, ItemLabelPairs, HiddenMarkovMixture, SampledSequences]
KINDS = {task.kind: task for task in _TASKS}


def token_task(settings: dict[str, Any]) -> TokenTask:
    """From a table with its ``kind`` and its settings."""
    one_of("kind of task", settings["kind"], KINDS)
    return from_dict(
        KINDS[settings["kind"]], {key: settings[key] for key in settings.keys() - {"kind"}}, "[task]"
    )
