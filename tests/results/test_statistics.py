import math

import numpy as np
import pytest
import torch
from scipy import stats

import interp_icl as icl
from interp_icl.results import significance, statistics

SETTINGS = {"method": "mean", "positions": "last", "metric": "m", "lower_is_better": False, "model": {}}


def noise(*shape, seed=0):
    return torch.randn(*shape, generator=torch.Generator().manual_seed(seed), dtype=torch.float64)


def coverage(ends, truth):
    return float(((ends[0] <= truth) & (truth <= ends[1])).double().mean())


@pytest.mark.parametrize("n", [2, 8, 64])
def test_intervals_cover_a_normal_mean_and_are_no_wider_than_needed(n):
    assert 0.935 < coverage(icl.interval(noise(2000, n)), 0) < 0.975


def test_intervals_cover_skewed_means():
    assert coverage(icl.interval(noise(2000, 32).exp()), math.exp(0.5)) > 0.93
    squared_errors = (noise(2000, 64) * (0.6 * noise(2000, 64, seed=1)).exp()).square()
    assert coverage(icl.interval(squared_errors), math.exp(0.72)) > 0.91


def test_repeats_of_a_query_are_one_piece_of_evidence():
    queries = torch.arange(64) % 12
    values = noise(2000, 12)[:, queries] + 0.2 * noise(2000, 64, seed=1)
    assert coverage(icl.interval(values), 0) < 0.7 < 0.93 < coverage(icl.interval(values, queries), 0)
    once = noise(12)
    assert np.allclose(icl.interval(once.repeat(5), list("abcdefghijkl") * 5), icl.interval(once))


def test_interval_takes_what_users_have():
    assert icl.interval([3, 3, 3]) == (3, 3)
    assert icl.interval(np.ones((2, 3, 5)))[0].shape == (2, 3)
    assert all(end.isnan() for values in ([1.0], [1, 2, np.nan]) for end in icl.interval(values))
    with pytest.raises(ValueError, match="one label for each of the 3"):
        icl.interval([1, 2, 3], [0, 1])


@pytest.mark.parametrize("hits", [0, 3, 20])
def test_rate_intervals_match_scipy(hits):
    right, expected = torch.arange(20) < hits, stats.binomtest(hits, 20).proportion_ci()
    assert np.allclose(icl.interval(right), expected)
    assert np.allclose(icl.interval(right.repeat(3), torch.arange(20).repeat(3)), expected)


@pytest.mark.parametrize(("up", "down"), [(0.01, 0), (0.04, 0.01), (0.03, 0.03), (0.3, 0.1)])
def test_changes_in_a_rate_are_covered_when_few_prompts_change(up, down):
    chance = torch.rand(2000, 64, generator=torch.Generator().manual_seed(0))
    changes = (chance < up).double() - (chance > 1 - down).double()
    assert coverage(statistics.bounds(changes, None, "change in a rate"), up - down) > 0.94


def test_the_saddlepoint_matches_drawn_weights():
    margins = noise(6, 20) + torch.linspace(0.3, 0.7, 6)[:, None]
    margins = margins[margins.mean(1) > 0]
    weights = torch.from_numpy(np.random.default_rng(0).exponential(size=(20, 400_000)))
    drawn = (margins @ weights < 0).double().mean(1)
    torch.testing.assert_close(significance._chance_of_no_margin(margins), drawn, rtol=0.1, atol=2e-5)


def marked(values, smallest, queries=None):
    settings = SETTINGS | {"smallest_effect": smallest}
    effects = icl.HeadEffects(values=values[None], baseline=values[0], queries=queries, settings=settings)
    return sorted(effects.to_frame().query("significant")["head"])


def test_long_tailed_effects_of_mean_zero_are_rarely_marked():
    alarms = [bool(marked(noise(16, 64, seed=seed).exp() - math.exp(0.5), 0)) for seed in range(200)]
    assert sum(alarms) <= 10


def test_only_heads_that_clearly_pass_the_smallest_effect_are_marked():
    values = 0.01 * noise(1024, 64)
    values[7] = noise(64) * 0.3 - 1
    values[8] += 0.03
    assert marked(values, 0.05) == [7] and marked(values, 0) == [7, 8]
    assert marked(values[:, :4].repeat(1, 16), 0.05, torch.arange(64) % 4) == []


def test_a_random_group_rarely_stands_out_from_random_groups():
    groups = noise(1000, 20, 1).exp() + 0.1 * noise(1000, 20, 32, seed=1)
    names = {str(index): [[0, 0]] for index in range(1000)}
    fields = {"random": groups[:, 1:], "baseline": groups[0, 0], "groups": names, "settings": SETTINGS}
    frame = icl.GroupEffects(values=groups[:, 0], **fields).to_frame()
    assert ((frame["excess_low"] > 0) | (frame["excess_high"] < 0)).mean() < 0.06
    assert (icl.GroupEffects(values=groups[:, 0] + 100, **fields).to_frame()["excess_low"] > 0).all()


def comparison(values, **fields):
    names = {"measures": ["m"], "conditions": ["a", "b"], "heading": "", "explanation": ""}
    return icl.Comparison(values=values[None], **names, settings={}, **fields)


def test_a_paired_difference_is_clear_where_intervals_overlap():
    first = 10 * noise(64)
    second = first + 1 + 0.1 * noise(64, seed=1)
    result = comparison(torch.stack([first, second]), base="a")
    a, b = (row for _, row in result.to_frame().iterrows())
    assert b["low"] < a["high"] and 0.9 < b["difference_low"] < b["difference_high"] < 1.1
    assert result.difference("m, b", "m, a") == pytest.approx(
        tuple(b[["difference", "difference_low", "difference_high"]])
    )
    assert result.difference("m, a", "m, b")[2] == pytest.approx(-b["difference_low"], abs=1e-3)


def test_a_rate_counts_only_the_prompts_in_its_denominator():
    values = torch.tensor([[1.0, torch.nan, torch.nan], [torch.nan] * 3])
    frame = comparison(values, rates=["m"]).to_frame()[["mean", "low", "high"]]
    assert frame.iloc[0].tolist() == pytest.approx([1, 0.025, 1]) and frame.iloc[1].isna().all()
