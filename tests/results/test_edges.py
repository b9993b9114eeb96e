"""Scores and circuits of edges: their numbers, their wording and their files."""

import itertools
import json
from dataclasses import fields, replace

import made_circuits
import numpy as np
import pytest
import torch
from matplotlib.figure import Figure

import interp_icl as icl
from interp_icl.results.graph import Graph
from interp_icl.results.mib import MIB_SHARES
from interp_icl.results.overlap import edge_overlap

SMALL = (3, 3, 3)


@pytest.fixture(scope="module")
def circuit():
    return made_circuits.circuit(SMALL, size=20)


@pytest.fixture(scope="module")
def scores():
    return made_circuits.scores(SMALL)


def by_role(circuit):
    """Each edge is ranked at two roles in turn."""
    ranking = circuit.ranking.repeat_interleave(2)
    roles = torch.tensor([2, 0]).repeat(len(circuit.ranking))
    return replace(circuit, ranking=ranking, ranking_roles=roles, estimates=circuit.estimates[:60])


def test_results_survive_saving_and_show_themselves(circuit, scores, tmp_path):
    bare = replace(circuit, effects=None, effect_queries=None, patterns=None, tokens=[])
    for number, result in enumerate([circuit, scores, by_role(circuit), bare]):
        result.save(tmp_path / str(number))
        loaded = icl.load_result(tmp_path / str(number))
        assert loaded.to_frame().equals(result.to_frame()) and repr(loaded) == repr(result)
        for field in fields(result):
            if isinstance(value := getattr(loaded, field.name), torch.Tensor):
                assert value.ndim == len(result.axes[field.name])
        assert loaded.plot()._repr_png_().startswith(b"\x89PNG") and "<table>" in loaded._repr_html_()
        axes = Figure().subplots()
        assert loaded.plot(ax=axes) is axes


def test_scores_are_listed_by_size_with_intervals_and_roles(scores):
    frame = scores.to_frame()
    assert list(frame) == ["edge", "effect", "low", "high", *made_circuits.ROLES]
    assert frame["edge"].tolist() == scores.top(10**6) and len(frame) == len(scores.graph)
    assert (np.diff(frame["effect"].abs()) <= 1e-9).all()
    np.testing.assert_allclose(frame[made_circuits.ROLES].sum(axis=1), frame["effect"], atol=1e-7)
    low, high = icl.interval(scores.values[scores.graph.numbers(scores.top(1))[0]])
    assert frame.loc[0, ["low", "high"]].tolist() == pytest.approx([float(low), float(high)])
    assert "estimates" in repr(scores)


def test_a_role_never_overwrites_a_column(scores):
    frame = replace(scores, roles=["low", "effect", "last"]).to_frame()
    assert frame["effect"].equals(scores.to_frame()["effect"]) and "at effect" in frame


def test_the_curve_holds_ratios_of_means_and_paired_differences(circuit):
    rows = circuit.curve().set_index(["ranking", "size"])
    place = circuit.sizes.tolist().index(20)
    row = rows.loc["EAP-IG", 20]
    gap = (circuit.intact - circuit.empty).mean()
    expected = [
        (circuit.scores[1, place] - circuit.empty).mean() / gap,
        1 - circuit.kl[1, place].mean() / circuit.empty_kl.mean(),
    ]
    np.testing.assert_allclose([row["faithfulness"], row["kl_removed"]], expected, 1e-4)
    low, high = icl.interval(circuit.kl[1, place] - circuit.kl[0, place])
    assert [row["difference_low"], row["difference_high"]] == pytest.approx([float(low), float(high)], 1e-4)
    assert row["faithfulness_low"] < row["faithfulness"] < row["faithfulness_high"]


def test_mib_areas_are_trapezoids(circuit):
    overshooting = replace(circuit, scores=circuit.empty + 1.3 * (circuit.scores - circuit.empty))
    search = overshooting.curve().query("ranking == 'search'").set_index("size")["faithfulness"]
    faithfulness = search[[int(share * len(circuit.graph)) for share in MIB_SHARES]].to_numpy()
    assert overshooting.cpr == pytest.approx(np.trapezoid(faithfulness, MIB_SHARES), abs=1e-3)
    assert overshooting.cmd == pytest.approx(np.trapezoid(abs(1 - faithfulness), MIB_SHARES), abs=1e-3)
    without = replace(circuit, settings=circuit.settings | {"mib_sizes": False})
    assert without.cpr is None and without.cmd is None and without.mib_areas() is None


def test_the_table_has_exact_effects_where_they_were_measured(circuit):
    frame = replace(circuit, effects=circuit.effects[:5]).to_frame()
    assert list(frame) == ["rank", "edge", "role", "effect", "low", "high", "estimate"]
    assert frame["edge"].tolist() == circuit.edges and frame["effect"].notna().sum() == 5
    np.testing.assert_allclose(frame["effect"][:5], circuit.effects[:5].mean(1), 1e-5)
    first = by_role(circuit).to_frame().iloc[0]
    assert first["edge"] == circuit.edges[0] + "@last" and first["estimate"] == circuit.estimates[0, 2]


def test_verdicts_follow_the_paired_differences(circuit):
    assert repr(circuit).count("clearly further from the intact model than the circuit") == 2
    assert "clearly closer to the intact model than the circuit" in repr(
        replace(circuit, kl=circuit.kl.flip(0))
    )
    assert "no clear difference in KL from the circuit" in repr(replace(circuit, kl=circuit.kl[[0, 0, 2]]))
    assert "makes the model worse" in repr(replace(circuit, intact=circuit.empty, empty=circuit.intact))


def test_nothing_to_find_is_said(circuit, scores):
    same = replace(circuit, empty_kl=circuit.empty_kl * 1e-7, empty=circuit.intact - 1e-6)
    assert repr(same).startswith("No circuit") and "->" not in repr(same)
    assert same.curve()[["faithfulness", "kl_removed"]].isna().all().all()
    unclear = replace(circuit, empty=circuit.intact.flip(0))
    assert "There is no faithfulness" in repr(unclear) and "nan" not in repr(unclear)
    assert unclear.curve()["faithfulness"].isna().all() and np.isnan(unclear.cpr)
    nothing = replace(scores, values=scores.values * 0, by_role=scores.by_role * 0)
    assert "No edge has any effect" in repr(nothing)
    for result in (same, unclear):
        assert result.plot()._repr_png_() and result.plot_curve()._repr_png_() and result._repr_html_()


def test_top_refuses_more_than_was_ranked(circuit):
    assert len(circuit.top(10**6)) == len(circuit.graph)
    with pytest.raises(ValueError, match="between 0 and 30"):
        replace(circuit, ranking=circuit.ranking[:30]).top(31)


def test_mib_files_keep_the_circuit_and_the_ranking(circuit, scores, tmp_path):
    file = tmp_path / "circuit.json"
    replace(circuit, ranking=circuit.ranking[:50]).to_mib(file)
    read = icl.read_mib(file)
    assert read.edges == circuit.edges and read.top(50) == circuit.top(50)
    assert len(read.scores) == len(circuit.graph) and sum(score > 0 for score in read.scores.values()) == 50
    assert read.cfg == {"n_layers": 3, "n_heads": 3, "parallel_attn_mlp": False, "d_model": 64}
    by_role(circuit).to_mib(file)
    assert icl.read_mib(file).edges == circuit.top(10)
    scores.to_mib(file, size=7)
    read = icl.read_mib(file)
    assert read.edges == scores.top(7)
    assert read.scores[read.edges[0]] == pytest.approx(-scores.to_frame()["effect"][0])


@pytest.mark.parametrize(
    "content, cause",
    [
        ("{", "is not JSON"),
        ([], "'cfg'"),
        ({"cfg": {}, "edges": []}, "'edges'"),
        ({"cfg": {}, "edges": {"m0->m1<q>": {}}}, "not named like"),
        ({"cfg": {}, "edges": {"m0->m1": {"score": 1, "in_graph": "false"}}}, "true or false"),
        ({"cfg": {}, "edges": {"m0->m1": {"score": float("nan"), "in_graph": True}}}, "not nan"),
    ],
)
def test_bad_mib_files_say_why(tmp_path, content, cause):
    (tmp_path / "bad.json").write_text(content if isinstance(content, str) else json.dumps(content))
    with pytest.raises(ValueError, match=cause):
        icl.read_mib(tmp_path / "bad.json")


def test_chance_overlap_equals_a_count_of_all_draws():
    graph = Graph((1, 1))
    first = ["input->a0.h0<q>", "a0.h0->m0", "m0->logits@last", "m0->logits@text"]
    second = ["input->m0", "m0->logits", "input->m1"]
    overlap = edge_overlap(graph, first, second)
    assert (overlap.first, overlap.shared, overlap.jaccard) == (3, 1, 0.2)
    assert overlap.chance.mean == pytest.approx(9 / len(graph))

    def draws(*nodes):
        pool = [name for name in graph.names() if set(name.partition("<")[0].split("->")) <= set(nodes)]
        return [set(draw) for draw in itertools.combinations(pool, 3)]

    pairs = itertools.product(draws("input", "a0.h0", "m0", "logits"), draws("input", "m0", "m1", "logits"))
    counts = [len(one & other) for one, other in pairs]
    within = overlap.chance_within_nodes
    assert within.mean == pytest.approx(np.mean(counts))
    assert [within.low, within.high] == np.quantile(counts, [0.025, 0.975], method="inverted_cdf").tolist()
    assert edge_overlap(graph, [], second).chance.high == 0
    assert edge_overlap(graph, graph.names(), second).chance.low == 3
