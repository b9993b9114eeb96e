"""From a command's options to a model and its prompts."""

import sys
from pathlib import Path
from typing import Any

import interp_icl as icl

Options = dict[str, Any]
_DEFAULTS = {"shared": False, "chat": False, "bos": True, "header": True}


def _given(options: Options) -> Options:
    return {key: value for key, value in options.items() if value != _DEFAULTS.get(key)}


def model_and_prompts(
    source: str,
    names: list[str | None],
    *,
    loading: Options,
    reading: Options,
    layout: Options,
    counts: Options,
) -> tuple[Any, list[Any]]:
    """Load a model, and draw prompts from each named task. ``reading`` describes the first task's file."""
    from interp_icl.models.checkpoints import is_run

    reading, layout, counts = _given(reading), _given(layout), _given(counts)
    if is_run(Path(source).expanduser()):
        if unused := reading | layout:
            raise ValueError(
                f"The {min(unused)} option is for language models, and {source} is a training run."
            )
        model = icl.load_model(source, **loading)
        tasks: list[Any] = [icl.training_task(model, name) for name in names]
        counts.setdefault("shots", icl.Run(Path(source)).about()["config"]["shots"])
    else:
        # Files first, so that a mistake in one costs no download.
        tasks = [_text_task(name, {} if index else reading) for index, name in enumerate(names)]
        model = icl.load_model(source, **loading)
        if "template" in layout:  # shells make real line breaks awkward
            layout["template"] = layout["template"].replace(r"\n", "\n").replace(r"\t", "\t")
        print(tasks[0], file=sys.stderr)
    # A reference with the same seed would be the same prompts again.
    seed = counts.pop("seed")
    prompts = [task.prompts(model, seed=seed + index, **counts, **layout) for index, task in enumerate(tasks)]
    print(prompts[0][0], file=sys.stderr)
    return model, prompts


def _text_task(name: str | None, reading: Options) -> Any:
    if name is None:
        raise ValueError(
            "--model is not a run folder, so --task is needed: a file of pairs, or a built-in task."
        )
    path = Path(name)
    if path.is_file() or path.suffix or len(path.parts) > 1:
        return icl.TextTask.from_file(path, **reading)
    if reading:
        raise ValueError("--columns, --no-header and --sheet describe a file, not a built-in task.")
    return icl.TextTask.builtin(name)
