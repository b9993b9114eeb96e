"""The comparison with gradient descent that suits a model, as one report."""

from dataclasses import replace
from typing import Unpack

from transformer_lens import TransformerBridge

from interp_icl.engine.calls import RunOptions, analysis
from interp_icl.prompts.core import Prompts
from interp_icl.prompts.vectors import RegressionPrompts
from interp_icl.results.base import Result
from interp_icl.results.report import Report
from interp_icl.theory.descent.algorithms import compare_algorithms, match_layers
from interp_icl.theory.descent.sparsity import weight_sparsity
from interp_icl.theory.descent.tuning_comparison import compare_fine_tuning


@analysis
def study_gradients(
    model: TransformerBridge,
    prompts: Prompts,
    *,
    rate: float | None = None,
    seed: int = 0,
    **options: Unpack[RunOptions],
) -> Report:
    """Explicit algorithms for a regressor, or fine-tuning at ``rate`` for a language model.

    ``interp-icl gradients`` is this.
    """
    if not isinstance(prompts, RegressionPrompts):
        report = compare_fine_tuning(model, prompts, rate=rate, seed=seed, **options)
        return replace(report, results=report.results | {"sparsity": weight_sparsity(model)})
    if rate is not None:
        raise ValueError("rate is for language models. A regressor's algorithms are tuned on other tasks.")
    results: dict[str, Result] = {
        "algorithms": compare_algorithms(model, prompts, seed=seed, **options),
        "layers": match_layers(model, prompts, seed=seed, **options),
    }
    task = prompts.origin.task
    if task is not None and task.inputs == "isotropic":
        skewed_task = task.shifted(inputs="anisotropic")
        seen = prompts.settings.get("seen", False)
        skewed = skewed_task.prompts(model, len(prompts), prompts.origin.shots, seed, seen=seen)
        shifted = compare_algorithms(model, skewed, seed=seed, **options)
        results["anisotropic"] = replace(shifted, heading=f"{shifted.heading}, shifted to anisotropic inputs")
    return Report(f"{model.cfg.model_name} against explicit descent", results, "algorithms")
