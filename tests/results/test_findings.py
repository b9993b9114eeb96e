"""Findings say what the numbers say, and claim nothing where there is only noise."""

import json

import pytest
import torch

import interp_icl as icl
from interp_icl.results.scores import Comparison


def comparison(made, lead):
    shared = 5 * made.noise(40)  # so that only a paired difference can be clear
    values = torch.stack([shared, shared + lead + made.noise(40) / 10])[None]
    names = {"measures": ["score"], "conditions": ["first", "second"], "base": "first"}
    return Comparison(**made.fields(values), **names, heading="Which?", explanation="Made up.")


@pytest.mark.parametrize(("lead", "verdict"), [(0.5, "clearly higher"), (-0.5, "clearly lower")])
def test_a_comparison_states_the_paired_difference(made, lead, verdict):
    result = comparison(made, lead)
    gap, low, high = result.difference("score, second", "score, first")
    [finding] = result.findings()
    assert f"It is {verdict} for 'second'" in finding and f"{gap:.3g} [{low:.3g}, {high:.3g}]" in finding


def test_noise_is_rarely_called_clear(made):
    findings = [comparison(made, 0).findings()[0] for _ in range(40)]
    assert sum("not clearly different" in finding for finding in findings) >= 35


@pytest.mark.parametrize(("metric", "harm"), [("logprob", -3), ("kl", 3)])
def test_only_heads_that_help_are_counted(made, metric, harm):
    values = made.noise(2, 3, 40) / 10
    assert (
        made.heads(values.clone(), metric=metric, smallest_effect=0.1)
        .findings()[0]
        .startswith("For none of 6")
    )
    values[1, 2] += harm
    values[0, 0] -= 2 * harm
    [finding] = made.heads(values, metric=metric, smallest_effect=0.1).findings()
    assert (
        finding.startswith("For 1 of 6 heads")
        and f"L1H2 changes it by {values[1, 2].mean():.3g} [" in finding
    )


def test_a_table_of_layers_shows_where_each_column_rises_and_falls(made):
    means = torch.tensor([[0, 0, 0.1, 0.9, 1, 1, 1, 1.1], [-2, -3, -2, -2, -0.1, 0, 0, 0]]).T
    grid = made.grid(means[None, ..., None] + made.noise(20) / 1000, ["last", "labels"])
    rows = icl.Grid(**vars(grid) | {"names": ["layer", "positions"]}).shown()
    assert list(zip(rows["positions"], rows["layer"], strict=True)) == [
        *(("labels", layer) for layer in "013"),
        *(("last", layer) for layer in "37"),
    ]


def test_a_report_opens_with_its_leading_findings(made):
    parts = {"heads": made.heads(made.noise(2, 3, 20)), "which": comparison(made, 1)}
    report = icl.Report("Mine", parts, "heads", leading=["which", "heads"])
    assert report.findings() == [*parts["which"].findings(), *parts["heads"].findings()]
    page = report.to_html()
    places = [page.index(text) for text in ("clearly higher", "<img", "<nav>", "<section")]
    assert places == sorted(places)
    assert json.loads(json.dumps(report.to_dict()))["findings"] == report.findings()
    with pytest.raises(ValueError, match="Choose from"):
        icl.Report("Mine", parts, "heads", leading=["head"])


@pytest.mark.parametrize("lines", [5, 12, 30])
def test_an_overview_keeps_to_its_lines(made, lines):
    parts = {f"part {number}": comparison(made, 1) for number in range(12)}
    overview = icl.Report("Long\n" * 200, parts, "part 0").overview(lines)
    assert len(overview.splitlines()) <= lines and ("clearly higher" in overview or lines == 5)


def test_what_limits_a_finding_stays_with_it(made):
    heads = made.heads(made.noise(12, 12, 8))
    heads.settings["prompts"]["shared"] = True
    overview = " ".join(icl.Report("Mine", {"heads": heads}, "heads").overview().split())
    assert "Too few prompts" in overview and "share their demonstrations" in overview
    many = icl.Report("Mine", {f"part {number}": comparison(made, 1) for number in range(8)}, "part 0")
    assert len(many.findings()) == 6 and "2 more findings" in many.overview(99) and "2 more" in many.to_html()


def test_one_prompt_gives_no_verdict(made):
    names = {"measures": ["score"], "conditions": ["first", "second"], "base": "first"}
    result = Comparison(**made.fields(torch.tensor([[[0.0], [9.0]]])), **names, heading="", explanation="")
    assert "untested" in result.findings()[0]
