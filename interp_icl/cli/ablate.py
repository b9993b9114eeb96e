"""``interp-icl ablate``"""

import re
import sys
from pathlib import Path
from typing import Annotated, Any

from typer import Option

import interp_icl as icl
from interp_icl.cli import common


def ablate(
    model: Annotated[str, Option(help="A Hugging Face id or a model folder.")],
    task: Annotated[str, Option(metavar="FILE_OR_NAME", help="A file of pairs, or a built-in task.")],
    n: Annotated[int | None, Option(help="How many prompts.  [default: 64]")] = None,
    shots: Annotated[int, Option(help="Demonstrations in each prompt.")] = 10,
    positions: Annotated[str, Option(help="all, last, query, inputs or labels.")] = "all",
    method: Annotated[str, Option(help="zero, mean or resample.")] = "zero",
    reference: Annotated[
        str | None,
        Option(
            metavar="FILE_OR_NAME", help="The task that mean and resample draw on.  [default: random labels]"
        ),
    ] = None,
    metric: Annotated[
        str | None, Option(help="logprob, prob, accuracy, label_accuracy, logit_diff or kl.")
    ] = None,
    heads: Annotated[str | None, Option(help="Only these heads, as 5.1,7.10 or L5H1,L7H10.")] = None,
    group: Annotated[
        list[str] | None, Option(metavar="NAME=HEADS", help="Also ablate these together.")
    ] = None,
    top: Annotated[int, Option(help="Top heads to follow up on held-out queries.")] = 10,
    estimate: Annotated[
        bool, Option("--estimate", help="Estimate by gradients; check the top heads.")
    ] = False,
    shared: Annotated[bool, Option("--shared", help="The same demonstrations in all prompts.")] = False,
    template: Annotated[
        str | None, Option(help=r"The text of a pair.  [default: Q: {x}\nA: {y}\n\n]")
    ] = None,
    instruction: Annotated[str | None, Option(help="Text before the demonstrations.")] = None,
    chat: Annotated[bool, Option("--chat", help="Use the model's chat template.")] = False,
    bos: Annotated[bool, Option(help="Start with the beginning-of-sequence token.")] = True,
    columns: Annotated[
        tuple[str, str] | None, Option(metavar="INPUT OUTPUT", help="The file's columns.")
    ] = None,
    header: Annotated[bool, Option(help="The file's first row names its columns.")] = True,
    sheet: Annotated[str | None, Option(help="The sheet of a workbook.")] = None,
    device: common.Device = "cpu",
    dtype: Annotated[str | None, Option(help="float32 (default), bfloat16, float16 or float64.")] = None,
    revision: Annotated[str | None, Option(help="A hub branch, tag or commit.")] = None,
    memory_gb: common.Memory = 1.0,
    seed: common.Seed = 0,
    out: common.Out = None,
    overwrite: common.Overwrite = False,
    as_json: common.Json = False,
) -> None:
    """Find the attention heads that do the in-context learning."""
    chosen = None if heads is None else _heads(heads)
    groups = _groups(group or [])
    common.check_out(out, overwrite)
    tasks = [_task(task, columns=columns, header=header, sheet=sheet)] + (
        [_task(reference)] if reference else []
    )
    loaded = icl.load_model(model, device=device, dtype=dtype, revision=revision)
    layout: dict[str, Any] = {"shared": shared, "instruction": instruction, "chat": chat, "bos": bos}
    if template is not None:  # shells make real line breaks awkward
        layout["template"] = template.replace(r"\n", "\n").replace(r"\t", "\t")
    prompts = [each.prompts(loaded, n, shots, seed, **layout) for each in tasks]
    print(tasks[0], prompts[0][0], sep="\n", file=sys.stderr)
    report = icl.study_heads(
        loaded,
        prompts[0],
        heads=chosen,
        groups=groups,
        top=top,
        estimate=estimate,
        method=method,
        positions=positions,
        metric=metric,
        reference=prompts[1] if reference else None,
        seed=seed,
        memory_gb=memory_gb,
    )
    common.deliver(report, out, overwrite, as_json)


def _task(name: str, **reading: Any) -> Any:
    path = Path(name)
    if path.is_file() or path.suffix or len(path.parts) > 1:
        return icl.TextTask.from_file(path, **reading)
    if any(value not in (None, True) for value in reading.values()):
        raise ValueError("--columns, --no-header and --sheet describe a file, not a built-in task.")
    return icl.TextTask.builtin(name)


def _heads(text: str) -> list[tuple[int, int]]:
    found = [re.fullmatch(r"L?(\d+)[.H](\d+)", part.strip(), re.IGNORECASE) for part in text.split(",")]
    if not all(found):
        raise ValueError(f"Cannot read {text!r} as heads. Write them as 5.1,7.10 or L5H1,L7H10.")
    return [(int(match[1]), int(match[2])) for match in found if match]


def _groups(entries: list[str]) -> dict[str, list[tuple[int, int]]]:
    groups = {}
    for entry in entries:
        name, _, members = entry.rpartition("=")
        if not name or name in groups:
            raise ValueError(f"Each --group needs a name of its own, as in induction=5.1,5.5; got {entry!r}.")
        groups[name] = _heads(members)
    return groups
