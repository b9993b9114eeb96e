"""What a circuit of edges does, in plain sentences."""

from __future__ import annotations

import math
from typing import TYPE_CHECKING

import pandas as pd

from interp_icl.results.sentences import counted

if TYPE_CHECKING:
    from interp_icl.results.edge_circuits import EdgeCircuit


def findings(circuit: EdgeCircuit) -> list[str]:
    """The circuit beside its controls, on held-out prompts."""
    distance = circuit.distance
    empty_kl = float(circuit.empty_kl.mean())
    if not circuit.has_circuit:
        return [
            f"With every edge cut, the {distance} from the intact model is only {empty_kl:.2g}. There is "
            "nothing for a circuit to explain, and no faithfulness. Choose a reference that changes the "
            "answer."
        ]
    curve = circuit.curve()
    search, estimated, random = (row for _, row in curve[curve["size"] == circuit.size].iterrows())
    without_circuit, without_random = (row for _, row in circuit.removal().iterrows())
    return [
        f"On {len(circuit.intact)} held-out prompts, a circuit of {counted(circuit.size, 'edge')} alone has "
        f"{_performance(search, distance)}. {_control(random, distance)}",
        _ends(circuit, has_faithfulness=not math.isnan(search["faithfulness"])),
        _control(estimated, distance),
        f"The model without the circuit has {_kl_and_faithfulness(without_circuit, distance)}.",
        f"Without as many random edges it has {_kl_and_faithfulness(without_random, distance)}: "
        f"{_verdict(without_random, 'without the circuit', distance)}.",
        *_search_notes(circuit),
        "At best, a circuit shows that its edges suffice under this reference. It is not the only one that "
        "does.",
    ]


def _performance(row: pd.Series, distance: str) -> str:
    """A row of the curve in words."""
    measures = _kl_and_faithfulness(row, distance)
    if math.isnan(row["kl_removed"]):
        return measures
    removed = with_interval(row, "kl_removed", ".0%")
    return f"{measures}, with {removed} of the empty circuit's {distance} removed"


def _kl_and_faithfulness(row: pd.Series, distance: str) -> str:
    kl = f"a {distance} of {with_interval(row, 'kl', '.3g')}"
    if math.isnan(row["faithfulness"]):
        return kl
    return f"{kl} and a faithfulness of {with_interval(row, 'faithfulness', '.2f')}"


def with_interval(row: pd.Series, name: str, style: str) -> str:
    mean, low, high = (row[column] for column in (name, f"{name}_low", f"{name}_high"))
    if math.isnan(mean):
        return "undefined"
    return f"{mean:z{style}}" if math.isnan(low) else f"{mean:z{style}} [{low:z{style}}, {high:z{style}}]"


def _control(row: pd.Series, distance: str) -> str:
    """Another ranking's row of the curve in words."""
    edges = row["ranking"] if row["ranking"].endswith("edges") else f"{row['ranking']}'s edges"
    verdict = _verdict(row, "the circuit", distance)
    return f"At the same size, {edges} have {_performance(row, distance)}: {verdict}."


def _verdict(row: pd.Series, base: str, distance: str) -> str:
    """By the paired difference in KL."""
    if row["difference_low"] > 0:
        return f"clearly further from the intact model than {base}"
    if row["difference_high"] < 0:
        return f"clearly closer to the intact model than {base}"
    return f"no clear difference in {distance} from {base}"


def _ends(circuit: EdgeCircuit, has_faithfulness: bool) -> str:
    """What KL and faithfulness are measured against."""
    intact = circuit.intact.double().mean()
    empty = circuit.empty.double().mean()
    empty_kl = circuit.empty_kl.mean()
    metric = circuit.settings["metric"]
    kl = f"The {circuit.distance} is from the intact model, and is {empty_kl:.3g} with no edges."
    if not has_faithfulness:
        return (
            f"{kl} There is no faithfulness, because {metric} does not clearly differ between the intact "
            f"model ({intact:.3g}) and the empty circuit ({empty:.3g}). So the circuit keeps the model's "
            "output, but nothing shows that this output solves a task."
        )
    scale = f"{kl} Faithfulness is 0 at the empty circuit's {metric} ({empty:.3g}), and 1 at the intact "
    scale += f"model's ({intact:.3g})."
    if circuit.help_given(empty - intact) < 0:
        return f"{scale} The empty circuit does better, so this is a circuit for what makes the model worse."
    return scale


def _search_notes(circuit: EdgeCircuit) -> list[str]:
    settings = circuit.settings
    searched = f"The search used {settings['searched_on']} other prompts."
    if "chosen_on" not in settings:
        return [searched]
    aim = f"{settings['removes']:.0%} of the empty circuit's {circuit.distance}"
    return [f"{searched} The size is the smallest tried that removes {aim} on {settings['chosen_on']} more."]
