"""``interp-icl probe``"""

import sys
from pathlib import Path
from typing import Annotated, Any

from typer import Option

import interp_icl as icl
from interp_icl.cli import common
from interp_icl.cli.inputs import Counts, Inputs, command, parse_heads, positions_option


@command("probes", "by_examples", "zero_shot")
def probe(
    inputs: Inputs,
    target: Annotated[
        str | None,
        Option(
            help="answer (default), task, weights, preprocessed, a learner's name, "
            "or a .npy file with a row for each pair or clean text."
        ),
    ] = None,
    versus: Annotated[
        list[str] | None,
        Option(metavar="FILE_OR_NAME", help="Mix in this text task, and probe for the task."),
    ] = None,
    positions: Annotated[
        str,
        Option(
            help="last, inputs or labels; or any other name of tokens, such as instruction, template or "
            "labels[0], whose last token is read."
        ),
    ] = "last",
    heads: Annotated[str | None, Option(help="Probe these heads' outputs, as 5.1,7.10.")] = None,
    by_examples: Annotated[bool, Option("--by-examples", help="Also probe after fewer examples.")] = False,
    untrained: Annotated[bool, Option("--untrained", help="Add an untrained model as a control.")] = False,
) -> "icl.Report":
    """Probe each layer, beside the embedding and shuffled targets."""
    from interp_icl.tasks.contrast import Contrast

    options: dict[str, Any] = {
        "heads": None if heads is None else parse_heads(heads),
        "positions": positions,
        "untrained": untrained,
        "seed": inputs.seed,
        "memory_gb": inputs.memory_gb,
    }
    name = target or ("task" if versus else "answer")
    targets = _targets(name)
    is_array = hasattr(targets, "shape")
    need_pairs = positions_option(positions) | {
        "--versus": versus,
        "--by-examples": by_examples,
        f"--target {name}": name != "answer" and not is_array,
    }
    model, tasks, drawing = inputs.model_and_tasks(*versus or [], need_pairs=need_pairs)
    parts = inputs.prompts(model, tasks, drawing, Counts(text=512 // len(tasks), regression=2048))
    prompts = icl.mixed_prompts(parts) if versus else parts[0]
    if is_array and isinstance(tasks[0], icl.TextTask):
        targets = _by_pair(targets, [pair for task in tasks for pair in task.pairs], len(prompts), name)
    elif is_array and isinstance(tasks[0], Contrast):
        targets = _of_drawn_rows(targets, len(tasks[0]), tasks[0].drawn(len(prompts), inputs.seed), name)
    results: dict[str, icl.Result] = {"probes": icl.probe_layers(model, prompts, targets, **options)}
    if by_examples:
        results["by_examples"] = icl.probe_examples(model, prompts, targets, **options)
    elif versus and positions == "last":  # the control for tasks that the query alone tells apart
        results["zero_shot"] = icl.probe_examples(model, prompts, targets, examples=[0], **options)
    return icl.Report(f"Probes: {model.cfg.model_name} on {prompts.settings['task']}", results, "probes")


def _by_pair(rows: Any, pairs: list[tuple[str, str]], prompts: int, name: str) -> Any:
    """A file with a row for each pair goes with the task's file, whatever prompts are drawn from it."""
    import numpy as np

    if rows.shape[:1] != (len(pairs),):
        if rows.shape[:1] != (prompts,):
            raise ValueError(
                f"{name} has shape {rows.shape}. It needs a row for each of the {len(pairs)} pairs, in their "
                f"order, or for each of the {prompts} prompts, in the order in which they are drawn."
            )
        common.say(
            f"{name} has a row for each prompt as drawn, not for each of the {len(pairs)} pairs.", sys.stderr
        )
        return rows
    found: dict[tuple[str, str], Any] = {}
    for pair, row in zip(pairs, rows, strict=True):
        if pair in found and not np.array_equal(found[pair], row):
            raise ValueError(f"The pair {pair!r} is listed twice, with different targets in {name}.")
        found[pair] = row
    return found


def _of_drawn_rows(rows: Any, texts: int, drawn: list[int], name: str) -> Any:
    if rows.shape[:1] != (texts,):
        raise ValueError(
            f"{name} has shape {rows.shape}. It needs a row for each of the {texts} clean texts."
        )
    return rows[drawn]


def _targets(name: str) -> Any:
    import numpy as np

    from interp_icl.checks import one_of
    from interp_icl.learners.catalog import LEARNERS
    from interp_icl.methods.probes.targets import NAMED

    if Path(name).suffix.lower() == ".npy":
        try:
            return np.load(Path(name).expanduser(), allow_pickle=False)
        except (ValueError, EOFError):
            raise ValueError(f"{name} is not an array of numbers or text saved by numpy.save.") from None
    one_of("target", name, dict.fromkeys([*NAMED, *LEARNERS]))
    return name if name in NAMED else icl.learner(common.choice(name))
