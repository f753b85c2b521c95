"""The hazard family against closed forms."""

import numpy as np
import pytest
import torch
from scipy import stats

from causal_ppl.frames.follow_up import recorded
from causal_ppl.models import CensoredTime, Hazard

VALUES = torch.tensor([-1.0, 0.0, 0.7], dtype=torch.float64)


def constant(step, measure="rmst"):
    """A hazard of 0.3, up to 6."""
    knots = np.concatenate([[-step], np.linspace(0, 6, 7 if step == 1 else 121)])
    return Hazard(knots=tuple(knots), cumulative=tuple(0.3 * (knots + step)), measure=measure)


def test_continuous_times_are_exponential():
    rate, family = 0.3 * VALUES.exp().numpy(), constant(1e-9)
    np.testing.assert_allclose(family.mean(VALUES), (1 - np.exp(-6 * rate)) / rate, rtol=1e-3)
    np.testing.assert_allclose(constant(1e-9, "survival").mean(VALUES), np.exp(-6 * rate))
    event, censored = (CensoredTime(VALUES, family).log_prob(torch.tensor(y)) for y in (2.0, -2.0))
    np.testing.assert_allclose(event - np.log(1e-9), np.log(rate) - 2 * rate, rtol=1e-5)
    np.testing.assert_allclose(censored, -2 * rate, rtol=1e-5)


def test_whole_number_times_are_geometric():
    family, times = constant(1), torch.arange(7.0)[:, None]
    law = stats.geom(1 - np.exp(-0.3 * VALUES.exp().numpy()), loc=-1)
    own = CensoredTime(VALUES, family)
    np.testing.assert_allclose(own.log_prob(times).exp(), law.pmf(times))
    np.testing.assert_allclose(own.log_prob(torch.tensor(9.0)).exp(), law.sf(6))
    np.testing.assert_allclose(family.mean(VALUES), law.sf(times[:6]).sum(0))
    torch.manual_seed(0)
    drawn = family.decode(own.sample((40_000,)))
    np.testing.assert_allclose(drawn.mean(0), family.mean(VALUES), atol=0.04)


@pytest.mark.parametrize("step", [1, 1e-6])
def test_the_score_slope_and_information_are_the_likelihoods(step):
    torch.manual_seed(0)
    family, value = constant(step), VALUES.repeat(30_000, 1).requires_grad_()
    time, end = CensoredTime(value, family).sample(), torch.randint(8, value.shape).double()
    y = recorded(time.abs().minimum(end), (time >= 0) & (time <= end))
    score, information = family.score(value.detach(), y, y, 0.0)
    for total, derivative in (
        (CensoredTime(value, family).log_prob(y), score),
        (family.mean(value), family.slope(value.detach())),
    ):
        torch.testing.assert_close(torch.autograd.grad(total.sum(), value)[0], derivative)
    np.testing.assert_allclose(information.mean(0), score.square().mean(0), rtol=0.04)


def test_the_fitted_baseline_of_alike_rows_is_kaplan_and_meiers():
    rng = np.random.default_rng(0)
    event, end = rng.poisson(3, (2, 5_000))
    y = recorded(torch.tensor(np.minimum(event, end)).double(), torch.tensor(event <= end))
    family = Hazard.up_to(4, y).around(torch.zeros_like(y), y, torch.ones_like(y))
    curve = stats.ecdf(stats.CensoredData.right_censored(np.minimum(event, end), event > end)).sf
    times = torch.arange(5.0).double()
    np.testing.assert_allclose((-family.baseline(times)).exp(), curve.evaluate(times), atol=1e-3)


def test_no_knot_is_one_subjects_time():
    y = torch.tensor(np.random.default_rng(0).exponential(size=2_000))
    assert not set(Hazard.up_to(2.0, y).knots) & set(y.tolist())
