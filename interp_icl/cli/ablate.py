"""``interp-icl ablate``"""

import re
from typing import Annotated

from typer import Option

import interp_icl as icl
from interp_icl.cli import common
from interp_icl.cli.inputs import model_and_prompts


def ablate(
    model: Annotated[str, Option(help="A Hugging Face id, a model folder or a run folder.")],
    task: Annotated[
        str | None,
        Option(metavar="FILE_OR_NAME", help="A file of pairs or a built-in task. A run defaults to its own."),
    ] = None,
    n: Annotated[int | None, Option(help="How many prompts.  [default: 64; for a run, 256]")] = None,
    shots: Annotated[int | None, Option(help="Demonstrations.  [default: 10; for a run, its own]")] = None,
    positions: Annotated[str, Option(help="all, last, query, inputs or labels.")] = "all",
    method: Annotated[str, Option(help="zero, mean or resample.")] = "zero",
    reference: Annotated[
        str | None,
        Option(
            metavar="FILE_OR_NAME", help="The task that mean and resample draw on.  [default: random labels]"
        ),
    ] = None,
    metric: Annotated[
        str | None, Option(help="logprob, prob, accuracy, label_accuracy, logit_diff, kl or squared_error.")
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
    step: common.Step = None,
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
    layout = {"shared": shared, "template": template, "instruction": instruction, "chat": chat, "bos": bos}
    loaded, prompts = model_and_prompts(
        model,
        [task, reference] if reference else [task],
        loading={"device": device, "dtype": dtype, "revision": revision, "step": step},
        reading={"columns": columns, "header": header, "sheet": sheet},
        layout=layout,
        counts={"n": n, "shots": shots, "seed": seed},
    )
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
