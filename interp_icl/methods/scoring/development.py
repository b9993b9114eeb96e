"""How does a result change over training?"""

import os
from collections.abc import Callable, Iterable

import torch
from transformer_lens import TransformerBridge

from interp_icl.models.loading import load_model
from interp_icl.progress import progress_bar
from interp_icl.results.base import Result
from interp_icl.results.lines import Lines
from interp_icl.training.run import Run


def over_checkpoints(
    run: str | os.PathLike[str],
    analysis: Callable[[TransformerBridge], Result],
    *,
    steps: Iterable[int] | None = None,
    device: str = "cpu",
    progress: bool = True,
) -> Lines:
    """Apply ``analysis(model)`` to each kept checkpoint, and draw each of its quantities against the step."""
    chosen = Run(run).checkpoints if steps is None else sorted(set(steps))
    if not chosen:
        raise ValueError(
            f"{os.fspath(run)} kept no checkpoints. Train it with log_checkpoints or checkpoint_every."
        )
    at_each_step = []
    with progress_bar(len(chosen), progress) as bar:
        for step in chosen:
            result = analysis(load_model(run, step=step, device=device))
            at_each_step.append(result.series())
            bar.update()
    shapes = {tuple((name, values.shape) for name, values in series.items()) for series in at_each_step}
    if len(shapes) > 1:
        raise ValueError("The analysis must give the same quantities, on as many prompts, at every step.")
    columns = [torch.stack(list(series.values())) for series in at_each_step]
    quantity = result.settings.get("score") or result.settings.get("metric", "value")
    return Lines(
        values=torch.stack(columns, 1),
        x=torch.tensor(chosen),
        lines=list(at_each_step[0]),
        labels=["step", quantity],
        heading=f"Over training: {result.title()}",
        explanation="Step 0 is the untrained model.",
        rates=result.rate_series(),
        queries=result.queries,
        settings=result.settings,
    )
