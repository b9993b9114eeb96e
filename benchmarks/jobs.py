"""Every public analysis as a job: its two sizes, how to call it, and what plain code would have to do."""

import tempfile
from collections.abc import Callable
from dataclasses import dataclass
from functools import cached_property
from pathlib import Path
from typing import Any

import plain
import torch
from published import step_seconds
from sklearn.kernel_ridge import KernelRidge

import interp_icl as icl
from interp_icl.methods.heads.ablation import RANDOM_DRAWS
from interp_icl.theory.bayes.bandit_prompts import bandit_prompts
from interp_icl.theory.bayes.digits import digit_prompts

Z, STATE, PATTERN = "attn.hook_z", "hook_out", "attn.hook_pattern"
QKV = "attn.hook_q", "attn.hook_k", "attn.hook_v", Z
SETS = 1 + RANDOM_DRAWS  # a set of heads, and its random controls
TEMPLATE = "{x}: {y}\n"
EDGES = ["input->a1.h0<v>", "a1.h0->logits", "a1.h0->m2", "m2->logits"]
FEATURES = 16, 64, 256, 1024, 4096
SHAPE = {"width": 96, "layers": 6, "heads": 4}
CONFIGS = {
    "linear": {"task": {"function": "linear", "dim": 8}, "model": SHAPE},
    "concepts": {
        "task": {"function": "concepts", "dim": 8, "pool": 8, "noise": 0.1},
        "model": SHAPE | {"classes": 2},
    },
    "markov": {"task": {"kind": "markov"}, "model": SHAPE | {"rotary": True}},
}
_ONES = "one two three four five six seven eight nine"
_TENS = "twenty thirty forty fifty sixty seventy eighty ninety"
PAIRS = [
    (f"{a}{b}{c}", f"{hundreds} hundred {tens}-{ones}")
    for a, hundreds in enumerate(_ONES.split(), 1)
    for b, tens in enumerate(_TENS.split(), 2)
    for c, ones in enumerate(_ONES.split(), 1)
]


def config(name: str, **changes: Any) -> icl.TrainConfig:
    return icl.TrainConfig.of(
        CONFIGS[name] | {"shots": 50, "steps": 4, "checkpoint_every": 2 * (name != "linear")} | changes
    )


@dataclass
class Case:
    """One input: ``n`` prompts of ``shots`` demonstrations, for the model that ``source`` names."""

    source: str
    model: Any
    n: int
    shots: int

    @cached_property
    def prompts(self) -> Any:
        if self.model.tokenizer is None:
            return icl.training_task(self.model).prompts(self.model, self.n, self.shots)
        return icl.TextTask(PAIRS).prompts(self.model, self.n, self.shots, template=TEMPLATE)

    @property
    def layers(self) -> int:
        return len(self.model.blocks)

    @property
    def heads(self) -> int:
        return self.layers * self.model.cfg.n_heads

    def some(self, count: int) -> list[tuple[int, int]]:
        """Heads spread evenly over the layers."""
        return [((2 * index + 1) * self.layers // (2 * count), index % 2) for index in range(count)]

    def passes(self, count: float = 1, *kept: str, scheme: str | None = None) -> float:
        """The seconds of that many plain passes over the prompts."""
        return count * plain.forward(self.model, self.prompts.under(scheme), *kept)

    def bare(self, count: float = 1) -> float:
        """The same without demonstrations."""
        return count * plain.forward(self.model, self.prompts.zero_shot())


@dataclass(frozen=True)
class Job:
    """``call`` holds further arguments after the model and the prompts, or makes the whole call itself.

    A job with a ``command`` is run by it, and its function is timed inside that run.
    """

    function: str
    sizes: tuple[tuple[int, int], tuple[int, int]]
    baseline: Callable[[Case], float] | None
    call: dict[str, Any] | Callable[[Case], Any] | None = None
    command: str | None = None
    model: str = "language"
    note: str = ""
    unit: str = "{n} x {shots}"

    def prepared(self, case: Case) -> Callable[[], Any]:
        if callable(call := self.call):
            return lambda: call(case)
        options = {key: own(case) if callable(own) else own for key, own in (call or {}).items()}
        prompts = case.prompts
        return lambda: getattr(icl, self.function)(case.model, prompts, **options)


def prompts(n: int, shots: int = 50) -> tuple[tuple[int, int], tuple[int, int]]:
    return (n, shots), (10 * n, shots)


def shots(n: int) -> tuple[tuple[int, int], tuple[int, int]]:
    return (n, 5), (n, 50)


def _neurons(c: Case) -> dict[tuple[int, int], icl.Edit]:
    """Ten in each layer, at the last token."""
    chosen = [(layer, unit) for layer in range(c.layers) for unit in range(10)]
    return {(i, unit): icl.Edit("mlp_post", i, neurons=[unit], positions="last") for i, unit in chosen}


def _controls(c: Case) -> float:
    return c.passes(2) + c.bare()


def _means(c: Case) -> float:
    return c.passes(1, Z)


def _head_study(c: Case) -> float:
    """The means and the sweep; on half of the prompts, ten sets with their random ones, ten heads twice."""
    return (
        _means(c) + c.passes(1 + c.heads + (10 * SETS + 21) / 2) + _controls(c) + c.passes(1 / c.n, PATTERN)
    )


def _paths(c: Case, heads: int) -> float:
    """A pass for each sender and for each edge, and as many for their controls."""
    return c.passes(2, Z) + c.passes(2 * heads + heads * (heads - 1))


def _head_scores(c: Case) -> float:
    return c.passes(1, PATTERN) + plain.forward(c.model, icl.repeated_prompts(c.model, c.n), PATTERN)


def _patching(c: Case, variants: int, kept: str) -> float:
    return c.passes(2, kept) + c.passes(1 + 2 * variants)


def _kinds(c: Case) -> float:
    on_half = _patching(c, c.heads, Z) + _controls(c) + _means(c) + c.passes(4 + SETS)
    return on_half / 2 + plain.forward(c.model, icl.repeated_prompts(c.model, c.n), PATTERN)


def _shot_curves(c: Case) -> float:
    counts = {0, c.shots, *(2**power for power in range(c.shots.bit_length()))}
    return 2 * sum(plain.forward(c.model, c.prompts.first(count)) for count in counts)


def _classify(c: Case) -> None:
    icl.classify(c.model, icl.TextTask.builtin("animal-or-country").prompts(c.model, c.n, c.shots))


def _circuit(c: Case) -> float:
    ranking = plain.backward(c.model, c.prompts) + c.passes(24)
    on_half = ranking + _paths(c, 6) + c.passes(2 + SETS) + c.passes(1, PATTERN)
    by_layer = _patching(c, 3 * c.layers, STATE) + c.passes(6 * c.layers) + _means(c)
    return on_half / 2 + _controls(c) + _head_scores(c) + c.passes(2, Z) + _patching(c, c.heads, Z) + by_layer


def _probes(c: Case) -> float:
    outputs = 1 if c.model.tokenizer is None else c.model.cfg.d_model
    return c.passes(1, STATE) + plain.probes(c.model, c.prompts, outputs)


def _probe_examples(c: Case) -> float:
    return sum(_probes(Case(c.source, c.model, c.n, shots)) for shots in (1, c.shots // 2, c.shots))


def _apply_probes(c: Case) -> None:
    short = icl.TextTask.builtin("antonym").prompts(c.model, 16, 1, template=TEMPLATE)
    icl.apply_probes(icl.probe_layers(c.model, short), c.model, c.prompts)


def _concept(c: Case) -> float:
    """Todd et al.'s, batched: 100 prompts for the means, 25 for each head, and 64 queries for each layer."""
    each, bare = c.passes(1, Z) / c.n, plain.forward(c.model, Case(c.source, c.model, 64, 0).prompts) / 64
    return (100 + 25 * (1 + c.heads) + c.n) * each + c.layers * 64 * bare


def _dual(c: Case) -> float:
    return c.passes(1, *QKV) + c.bare()


def _features(c: Case) -> float:
    return c.passes(0.5, *QKV) + plain.random_features(c.model, c.prompts, FEATURES)


def _stacked(c: Case) -> float:
    """Three passes, two of which weigh the values anew in every layer."""
    return c.passes() + c.passes(2, PATTERN) + 2 * c.layers * plain.weighing(c.model, c.prompts)


def _dual_study(c: Case) -> float:
    bound = c.passes(0.5, *QKV)
    return bound + 2 * _dual(c) + plain.untrained(c.model) + _stacked(c) + _features(c)


def _tuning_study(c: Case) -> float:
    """Five orders, two label controls and an untrained model; layer-causal steps count as plain ones."""
    tuning = 7 * plain.fine_tune(c.model, c.prompts) + plain.untrained(c.model)
    return tuning + c.passes(8, "attn.hook_attn_scores", "hook_attn_out") + c.bare(2)


def _under_schemes(c: Case, count: float) -> float:
    return sum(c.passes(count, scheme=scheme) for scheme in ("causal", "prefix", "bag", "invicl"))


def _invariance(c: Case) -> float:
    return _under_schemes(c, 7 + c.shots) + _under_schemes(Case(c.source, c.model, min(c.n, 4), 4), 8)


def _series(c: Case) -> float:
    values = torch.rand(c.n, c.shots, generator=torch.Generator().manual_seed(0))
    return 6 * plain.forward(c.model, digit_prompts(c.model, values, 2)[0])


def _bandit(c: Case) -> float:
    asked = bandit_prompts(c.model, c.n, 6, 0, hint=True, informative=True).prompts
    return 3 * sum(plain.forward(c.model, asked.first(count)) for count in (0, 1, 3, 6))


def _curves(c: Case) -> float:
    """The baseline's learners are not tuned."""
    return c.passes() + 10 * c.n * plain.learners(c.prompts, "least-squares", "ridge", "lasso", "neighbours")


def _tuned_descents(c: Case, steps: list[int]) -> float:
    """65 rates of GD and 247 settings of GD++, on 4,096 other prompts."""
    plus = 247 * sum(k for k in steps if k > 1) * plain.descent(c.prompts, 4096, True)
    return 65 * sum(steps) * plain.descent(c.prompts, 4096) + plus


def _algorithms(c: Case) -> float:
    return 2 * plain.backward(c.model, c.prompts) + _tuned_descents(c, [1, c.layers, 4 * c.layers])


def _matching(c: Case) -> float:
    return 2 * _probes(c) + _tuned_descents(c, [1, 2, 3, 4, 8, 16])


def _pruning(c: Case) -> float:
    return c.passes((1 + c.heads + 3 + SETS) / 2)


def _training(c: Case) -> float:
    """As many steps of Adam on a Hugging Face GPT-2 of the same shape, and as many validations."""
    validation = Case(c.source, c.model, 1024, c.shots).passes(1 + -(-c.n // 100))
    return validation + c.n * step_seconds(5, 8, c.shots + 1, *SHAPE.values())


def _kernel_ridge(c: Case) -> float:
    keys = torch.randn(1600, 2).double().numpy()

    def fit() -> None:
        for length in (20, 60, 200, 600, 1500):
            KernelRidge(0.01, kernel="rbf").fit(keys[:length], keys[:length, 0]).predict(keys[-100:])

    return c.n * plain.once("kernel ridge", fit)


def _simulation(c: Case) -> None:
    weights = [torch.eye(16)[:rows, :columns] + 0.1 for rows, columns in ((16, 8), (16, 16), (2, 16))]
    icl.simulate_gd(torch.rand(c.shots, 8) + 0.1, torch.rand(c.shots, 2), weights, lr=1e-4, steps=c.n)


def _in_new_folder(job: Callable[[Case, Path], Any]) -> Callable[[Case], Any]:
    def run(c: Case) -> None:
        with tempfile.TemporaryDirectory() as folder:
            job(c, Path(folder))

    return run


LAST, SOME, FOUR = {"positions": "last"}, {"heads": lambda c: c.some(8)}, {"heads": lambda c: c.some(4)}
ZERO = {"method": "zero"}
STEPS: dict[str, Any] = {"unit": "{n} steps", "model": "linear"}
LINEAR: dict[str, Any] = {"model": "linear"}
CONCEPTS: dict[str, Any] = {"model": "concepts"}

JOBS = [
    Job("sweep", shots(2), lambda c: c.passes(1 + 10 * c.layers), {"variants": _neurons}, note="neurons"),
    Job("activations", shots(4), lambda c: c.passes(1, "mlp.hook_post"), LAST | {"site": "mlp_post"}),
    Job("gradients", prompts(1), lambda c: plain.backward(c.model, c.prompts), LAST | {"site": "z"}),
    Job("evaluate", prompts(2), Case.passes),
    Job("evaluate_controls", shots(4), _controls),
    Job("generate", prompts(2), lambda c: plain.generate(c.model, c.prompts, 8)),
    Job("ablate_heads", prompts(2), lambda c: c.passes(1 + c.heads), LAST | ZERO, note="last, zero"),
    Job("ablate_heads", shots(2), lambda c: c.passes(9), SOME | ZERO, note="all, 8 heads, zero"),
    Job(
        "ablate_heads",
        shots(2),
        lambda c: c.passes(2 + c.heads),
        LAST,
        note="last, mean",
    ),
    Job("estimate_heads", prompts(1), lambda c: _means(c) + plain.backward(c.model, c.prompts), {"check": 0}),
    Job(
        "ablate_groups",
        shots(2),
        lambda c: _means(c) + c.passes(1 + SETS),
        {"groups": lambda c: {"g": c.some(4)}} | LAST,
    ),
    Job("ablate_top_heads", shots(2), lambda c: _means(c) + c.passes((2 + 10 * SETS + c.heads) / 2), LAST),
    Job("study_heads", shots(4), _head_study, command="ablate --positions last"),
    Job("attention_patterns", shots(1), lambda c: c.passes(7 / 8, PATTERN), FOUR),
    Job("score_heads", prompts(1), _head_scores),
    Job("attention_shares", shots(4), lambda c: c.passes(7 / 8, PATTERN), FOUR),
    Job("attribute_logits", shots(4), lambda c: c.passes(2, Z, "hook_mlp_out")),
    Job("ablate_mlps", shots(2), lambda c: c.passes(3 + 2 * c.layers)),
    Job("knock_out", shots(2), lambda c: c.passes(2 + 4 * c.layers)),
    Job("attention_saliency", shots(2), lambda c: 2 * plain.backward(c.model, c.prompts)),
    Job("function_vector_scores", shots(2), lambda c: _patching(c, c.heads, Z)),
    Job("study_head_kinds", shots(4), _kinds),
    Job("error_curves", shots(4), _shot_curves, note="text"),
    Job("wrong_labels", shots(2), lambda c: c.passes(5) + c.bare(), note="text"),
    # few_shot.py has the baselines of these.
    Job("logit_lens", shots(4), None),
    Job("classify", shots(4), None, _classify),
    Job(
        "icl_score",
        prompts(2),
        None,
        lambda c: icl.icl_score(c.model, str(PAIRS), n=c.n),
        unit="{n} passages",
    ),
    Job("patch_layers", shots(1), lambda c: _patching(c, 3 * c.layers, STATE)),
    Job("patch_heads", shots(2), lambda c: _patching(c, c.heads, Z)),
    Job("patch_paths", shots(1), lambda c: _paths(c, 4), FOUR | {"method": "resample"}),
    Job("keep_heads", shots(2), lambda c: _means(c) + c.passes(2 + SETS), FOUR | LAST),
    Job("prune_heads", shots(2), _pruning, LAST),
    Job("head_shares", shots(2), lambda c: _means(c) + c.passes(1 + c.heads), LAST),
    Job("study_circuit", shots(2), _circuit, command="circuits --no-edges"),
    # edges.py has the baselines of these.
    Job("score_edges", shots(2), None),
    Job("evaluate_circuit", shots(2), None, {"edges": EDGES}),
    Job("compare_circuits", shots(2), None, {"circuits": {"all": EDGES, "some": EDGES[:2]}}),
    Job("find_circuit", shots(4), None, {"size": 20, "iterations": 10}),
    Job("hidden_states", shots(4), lambda c: c.passes(1, STATE)),
    Job("probe_layers", shots(16), _probes, command="probe"),
    Job("probe_examples", shots(12), _probe_examples, {"examples": lambda c: (1, c.shots // 2, c.shots)}),
    Job(
        "apply_probes",
        shots(8),
        lambda c: c.passes(1, STATE) + _probes(Case(c.source, c.model, 16, 1)),
        _apply_probes,
    ),
    Job("concept_vector", shots(16), _concept, command="concept"),
    Job("dual_model", prompts(1), _dual),
    Job("dual_features", shots(2), _features, {"layer": lambda c: c.layers // 2 - 1}),
    Job("stacked_dual", shots(2), _stacked),
    Job("dual_bound", shots(4), lambda c: c.passes(0.5, *QKV), {"head": lambda c: (c.layers // 2 - 1, 0)}),
    Job("study_dual", shots(4), _dual_study, command="dual"),
    Job("fine_tuned", shots(4), lambda c: plain.fine_tune(c.model, c.prompts), {"rate": 1e-4}),
    Job(
        "study_gradients",
        shots(2),
        _tuning_study,
        command="gradients --rate 0.0001",
        note="compare_fine_tuning",
    ),
    Job(
        "weight_sparsity",
        ((1, 5), (10, 5)),
        None,
        lambda c: icl.weight_sparsity(c.model, [1e-3] * c.n),
        unit="{n} thresholds",
    ),
    Job("order_sensitivity", shots(1), lambda c: _under_schemes(c, 3), {"orders": 3}),
    Job("scheme_properties", prompts(1, 4), lambda c: _under_schemes(c, 8)),
    Job("position_effects", shots(1), lambda c: c.passes(1 + c.shots), {"schemes": "causal"}),
    Job("study_invariance", shots(1), _invariance, command="invariance"),
    Job("study_regret", shots(2), _series, command="regret --length {shots}", note="series_regret"),
    Job("informative_bandit", prompts(1, 6), _bandit, lambda c: icl.informative_bandit(c.model, n=c.n)),
    Job("train", prompts(20), _training, command="train {config} --steps {n}", **STEPS),
    Job("train_grid", prompts(10), None, command="grid {config} --steps {n} --seeds 2", **STEPS),
    Job("rule_distances", prompts(128), None, model="markov"),
    Job("study_formation", prompts(16), None, lambda c: icl.study_formation(c.source, n=c.n), model="markov"),
    Job("demo", prompts(100, 10), None, command="demo --steps {n}", **STEPS),
    Job(
        "fine_tune_pruned",
        prompts(5),
        _training,
        _in_new_folder(lambda c, out: icl.fine_tune_pruned(c.source, [(1, 0)], c.n, out)),
        **STEPS,
    ),
    Job("error_curves", prompts(128), _curves, **LINEAR),
    Job("study_regression", prompts(128), lambda c: 5 * _curves(c), command="eval", **LINEAR),
    Job("study_heads", prompts(32), _head_study, command="ablate", **LINEAR),
    Job("probe_layers", prompts(256), _probes, **LINEAR),
    Job(
        "p_probe",
        prompts(128),
        None,
        lambda c: icl.p_probe(c.model, icl.training_task(c.model).prompts(c.model, c.n, 50, queries=11)),
        **LINEAR,
    ),
    Job(
        "study_pruning",
        prompts(32),
        lambda c: _pruning(c) + c.passes(1 + c.heads) + 1.5 * _probes(c),
        **LINEAR,
    ),
    Job(
        "over_checkpoints",
        prompts(128),
        lambda c: c.passes(3),
        lambda c: icl.over_checkpoints(c.source, lambda m: icl.evaluate(m, c.prompts)),
        **CONCEPTS,
    ),
    Job("compare_algorithms", prompts(128), _algorithms, **LINEAR),
    Job("match_layers", prompts(128), _matching, **LINEAR),
    Job(
        "regression_regret",
        prompts(128),
        lambda c: c.passes() + c.n * c.shots * plain.learners(c.prompts, "least-squares"),
        **LINEAR,
    ),
    Job("bayes_kl", prompts(128), Case.passes, **CONCEPTS),
    Job("bayes_regret", prompts(128), Case.passes, **CONCEPTS),
    Job("wrong_labels", prompts(128), lambda c: c.passes(5), **CONCEPTS),
    Job(
        "study_regret", prompts(128), lambda c: c.passes(6), command="regret", note="study_bayes", **CONCEPTS
    ),
    Job(
        "pretraining_error",
        prompts(5),
        _training,
        _in_new_folder(
            lambda c, out: icl.pretraining_error(
                out, config("concepts", checkpoint_every=0), depths=[6], steps=[c.n], n=64
            )
        ),
        **STEPS,
    ),
    Job(
        "kernel_ridge_attention",
        prompts(2),
        _kernel_ridge,
        lambda c: icl.kernel_ridge_attention(n=c.n),
        unit="{n} contexts",
        **LINEAR,
    ),
    Job("descent_under_masks", prompts(128), None, lambda c: icl.descent_under_masks(8, 50, n=c.n), **LINEAR),
    Job("simulate_gd", prompts(10), None, _simulation, **STEPS),
]
