"""The conventions of the API, held over every public analysis."""

import inspect
import pydoc
import re
from collections import defaultdict
from typing import get_args, get_type_hints

import everything
import pytest
import torch
from matplotlib.figure import Figure
from transformer_lens import TransformerBridge

import interp_icl as icl
from interp_icl.engine.metrics import MetricLike
from interp_icl.prompts.core import Positions


def is_analysis(thing):
    if not inspect.isfunction(thing) or thing.__name__ in ("load_result", "join", "without_heads"):
        return False
    returned = get_type_hints(thing).get("return")
    gives_result = inspect.isclass(returned) and issubclass(returned, icl.Result | icl.Report)
    return gives_result or hasattr(thing, "is_analysis")


ANALYSES = {name: getattr(icl, name) for name in icl.__all__ if is_analysis(getattr(icl, name))}
PARAMETERS = {name: inspect.signature(function).parameters for name, function in ANALYSES.items()}

# Released signatures, which programs rely on.
POSITIONAL = {
    **dict.fromkeys(["probe_layers", "probe_examples"], "targets"),
    **dict.fromkeys(
        ["order_sensitivity", "scheme_properties", "position_effects", "study_invariance"], "schemes"
    ),
    **dict.fromkeys(["compare_algorithms", "match_layers"], "learners"),
    **dict.fromkeys(["prune_heads", "study_pruning"], "keep"),
    "ablate_top_heads": "k",
    "apply_probes": "targets",
    "dual_features": "counts",
    "dual_model": "layer",
    "generate": "tokens",
    "knock_out": "pairs",
    "study_bayes": "seed",
    "study_circuit": "top",
    "study_dual": "layer seed",
    "wrong_labels": "shares",
}
OTHER_DEFAULTS = {
    "method": {"prune_heads", "concept_vector"},
    "positions": {"ablate_mlps", "attention_shares", "patch_heads", "patch_layers", "logit_lens"}
    | {"apply_probes", "hidden_states", "probe_layers", "probe_examples"},
}
SHARED = """metric reference method positions scheme seed draws smallest_effect tuning learners memory_gb
    batch_size fast progress device"""
# These read, or measure one quantity that a theory defines. Any other analysis of prompts scores them.
WITHOUT_METRIC = set(
    """activations generate attention_patterns attention_shares score_heads hidden_states probe_layers
    probe_examples apply_probes p_probe dual_model dual_features dual_bound stacked_dual study_dual
    classify rule_distances regression_regret compare_algorithms match_layers compare_fine_tuning
    study_gradients
    bayes_kl bayes_regret study_bayes scheme_properties""".split()  # noqa: SIM905
)


def test_every_analysis_is_run_by_the_shared_tests(runs_folder):
    assert len(ANALYSES) >= 63
    assert {re.split("[,:]", name)[0] for name in everything.outcomes(runs_folder)} == set(ANALYSES)


@pytest.mark.parametrize("name", ANALYSES)
def test_signature(name):
    parameters = PARAMETERS[name]
    if "prompts" in parameters:
        assert list(parameters)[name == "apply_probes" :][:2] == ["model", "prompts"]
        optional = [
            p.name for p in parameters.values() if p.kind != p.KEYWORD_ONLY and p.default is not p.empty
        ]
        assert optional == POSITIONAL.get(name, "").split()
        assert ("metric" in parameters) == (name not in WITHOUT_METRIC)
        assert {"memory_gb", "batch_size", "fast", "progress"} <= set(parameters)
    if name != "check_model":  # it takes whatever load_model does
        assert "model" not in parameters or parameters["model"].annotation is TransformerBridge
        assert all(p.kind != p.VAR_KEYWORD for p in parameters.values())
    shown = pydoc.render_doc(ANALYSES[name], renderer=pydoc.plaintext)
    assert ANALYSES[name].__doc__ and all(keyword in shown for keyword in parameters)
    for parameter in parameters.values():
        assert parameter.annotation is not parameter.empty
        assert parameter.name == "device" or parameter.annotation not in (str, str | None), "use a Literal"
    if "metric" in parameters:
        assert parameters["metric"].annotation == MetricLike
    if "positions" in parameters:
        assert set(get_args(Positions)) <= set(get_args(parameters["positions"].annotation))
    if re.match("ablate|patch|knock|keep|prune|estimate|attribute|study_(heads|circuit)", name):
        assert "reference" in parameters


def test_one_name_has_one_default():
    defaults = defaultdict(set)
    for name, parameters in PARAMETERS.items():
        for keyword in set(SHARED.split()) & set(parameters):
            if name not in OTHER_DEFAULTS.get(keyword, ()):
                defaults[keyword].add(parameters[keyword].default)
    assert {keyword: len(found) for keyword, found in defaults.items()} == dict.fromkeys(SHARED.split(), 1)


@pytest.mark.parametrize("name", ANALYSES)
def test_results_print_draw_save_and_load(name, runs_folder, tmp_path):
    outcomes = everything.outcomes(runs_folder)
    parts = [outcome for call, outcome in outcomes.items() if re.split("[,:]", call)[0] == name]
    if name in ("generate", "hidden_states"):
        assert all(isinstance(part, list | torch.Tensor) for part in parts)
        return
    for index, result in enumerate({type(part): part for part in parts}.values()):
        assert result.title() in repr(result) and len(result.to_frame())
        figure = Figure()
        left, right = figure.subplots(1, 2)
        result.plot(ax=left)
        drawn = [axes for axes in figure.findobj(type(left)) if axes.has_data() or axes.texts]
        assert drawn and right not in drawn and result.plot().axes
        result.save(tmp_path / str(index))
        loaded = icl.load_result(tmp_path / str(index))
        assert type(loaded) is type(result) and repr(loaded) == repr(result)
        torch.testing.assert_close(
            everything.tensors_of(loaded), everything.tensors_of(result), atol=0, rtol=0, equal_nan=True
        )
