import numpy as np
import pytest
import torch
from scipy import stats

from interp_icl.results import statistics
from interp_icl.results.scores import summarise


def noise(*shape):
    return torch.randn(*shape, generator=torch.Generator().manual_seed(0), dtype=torch.float64)


@pytest.mark.parametrize("n", [8, 64])
def test_intervals_cover_the_true_mean(n):
    low, high = statistics.interval(noise(2000, n))
    assert 0.93 < ((low < 0) & (high > 0)).double().mean() < 0.97


def test_rate_intervals_match_scipy():
    for hits in (0, 3, 20):
        found = statistics.rate_interval((torch.arange(20) < hits).float()[None])
        assert np.allclose(torch.cat(found), stats.binomtest(hits, 20).proportion_ci())


def test_p_values_match_an_exact_permutation_test():
    values = noise(5, 10) + 0.5
    exact = stats.permutation_test((values.numpy(),), np.mean, permutation_type="samples", axis=1).pvalue
    assert np.allclose(statistics.p_values(values), exact, atol=0.01)
    assert statistics.p_values(torch.zeros(1, 10)).item() == 1


def test_one_real_effect_among_a_thousand_passes_at_the_default_count():
    values = noise(1024, 64)
    values[7] += 1
    assert (statistics.q_values(statistics.p_values(values)) <= 0.05).nonzero().tolist() == [[7]]


def test_a_rate_counts_only_the_prompts_in_its_denominator():
    row = summarise(torch.tensor([[1.0, torch.nan, torch.nan]]), "Rec2FTP").iloc[0]
    assert row.tolist() == pytest.approx([1, 0.025, 1])
