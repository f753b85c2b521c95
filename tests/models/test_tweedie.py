"""The Tweedie distribution against its definition as a Poisson sum of exponentials."""

import numpy as np
import pytest
import torch
from scipy import stats

from causal_ppl.models import Tweedie


@pytest.mark.parametrize(("loc", "dispersion"), [(0.2, 3.0), (1.0, 1.0), (30.0, 0.5)])
def test_the_density_is_that_of_a_poisson_sum_of_exponentials(loc, dispersion):
    rate, size = 2 * loc**0.5 / dispersion, dispersion * loc**0.5 / 2
    y, counts = loc * np.array([0.1, 1.0, 3.0]), np.arange(1, 300)[:, None]
    density = (stats.poisson.pmf(counts, rate) * stats.gamma.pdf(y, counts, scale=size)).sum(0)
    tweedie = Tweedie(*torch.tensor([loc, dispersion], dtype=torch.float64))
    assert np.allclose(tweedie.log_prob(torch.tensor([0.0, *y])), [-rate, *np.log(density)])


def test_draws_have_the_stated_mean_variance_and_share_of_zeros():
    with torch.random.fork_rng():
        torch.manual_seed(0)
        draws = Tweedie(4.0, 3.0).expand((2,)).sample((100_000,))
    assert float(draws.mean()) == pytest.approx(4, rel=0.02)
    assert float(draws.var()) == pytest.approx(3 * 4**1.5, rel=0.03)
    assert float((draws == 0).double().mean()) == pytest.approx(np.exp(-4 / 3), abs=0.005)
