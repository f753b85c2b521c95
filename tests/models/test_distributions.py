"""One table drives the checks of every dose distribution."""

import numpy as np
import pyro
import pytest
import torch
from scipy import integrate, stats

from causal_ppl.models import BetaDose, SigmoidDose


def truncated_logistic(loc, scale):
    base = stats.logistic(loc, scale)
    low, mass = base.cdf(0), base.cdf(1) - base.cdf(0)
    return (lambda p: base.pdf(p) / mass), (lambda p: (base.cdf(p) - low) / mass)


def beta_by_mode(mode, concentration):
    base = stats.beta(1 + mode * concentration, 1 + (1 - mode) * concentration)
    return base.pdf, base.cdf


CASES = [
    *(
        (SigmoidDose, truncated_logistic, p)
        for p in [(0.3, 0.1), (0.5, 3.0), (-0.4, 0.2), (1.3, 0.05)]
    ),
    *((BetaDose, beta_by_mode, p) for p in [(0.3, 8.0), (0.5, 0.2), (0.02, 4.0), (0.9, 60.0)]),
]
each_case = pytest.mark.parametrize(("kind", "reference", "params"), CASES)


def tensors(values, grad=False):
    return [torch.tensor(v, dtype=torch.float64, requires_grad=grad) for v in values]


@each_case
def test_density_integrates_to_one_and_agrees_with_scipy(kind, reference, params):
    dose, grid = kind(*tensors(params)), torch.linspace(0.01, 0.99, 50, dtype=torch.float64)
    area = integrate.quad(lambda p: dose.log_prob(*tensors([p])).exp().item(), 0, 1)[0]
    assert area == pytest.approx(1, abs=1e-6)
    np.testing.assert_allclose(dose.log_prob(grid).exp(), reference(*params)[0](grid), rtol=1e-6)


@each_case
def test_sampler_follows_the_density(kind, reference, params):
    torch.manual_seed(0)
    draws = kind(*tensors(params)).sample((20_000,))
    assert stats.kstest(draws, reference(*params)[1]).pvalue > 1e-4


@each_case
def test_density_gradients_match_finite_differences(kind, reference, params):
    doses = torch.tensor([0.1, 0.5, 0.95], dtype=torch.float64)
    assert torch.autograd.gradcheck(lambda *p: kind(*p).log_prob(doses), tensors(params, True))


@each_case
def test_sampler_gradient_is_the_gradient_of_the_mean(kind, reference, params):
    def mean(first):
        return integrate.quad(lambda p: p * reference(first, params[1])[0](p), 0, 1)[0]

    torch.manual_seed(0)
    leaves = tensors(params, grad=True)
    kind(*leaves).rsample((100_000,)).mean().backward()
    expected = (mean(params[0] + 1e-4) - mean(params[0] - 1e-4)) / 2e-4
    assert leaves[0].grad.item() == pytest.approx(expected, rel=0.03, abs=1e-3)


@each_case
def test_mode_is_where_the_density_peaks(kind, reference, params):
    dose, grid = kind(*tensors(params)), torch.linspace(0, 1, 1001, dtype=torch.float64)
    assert dose.log_prob(grid).isfinite()[1:-1].all()
    assert grid[dose.log_prob(grid).argmax()].item() == pytest.approx(dose.mode.item(), abs=1e-3)


@each_case
def test_it_broadcasts_inside_a_plate(kind, reference, params):
    with pyro.plate("rows", 7):
        assert pyro.sample("dose", kind(*tensors(params))).shape == (7,)


def test_sigmoid_dose_is_finite_far_in_its_tail():
    dose = SigmoidDose(torch.tensor(-30.0), torch.tensor(0.1))
    # Far from its centre a logistic is an exponential.
    assert dose.log_prob(torch.tensor(0.2)).item() == pytest.approx(np.log(10) - 2, abs=1e-2)


@each_case
def test_the_mean_is_the_densitys(kind, reference, params):
    expected = integrate.quad(lambda p: p * reference(*params)[0](p), 0, 1)[0]
    assert kind(*tensors(params)).mean.item() == pytest.approx(expected, abs=1e-6)


def test_sigmoid_doses_mean_and_cdf_hold_far_out():
    means = SigmoidDose(torch.tensor([-300.0, 300.0]), torch.tensor(0.01)).mean
    np.testing.assert_allclose(means, [0.01, 0.99], rtol=1e-4)
    assert SigmoidDose(0.3, 0.1).cdf(torch.tensor([-1.0, 0, 1, 2])).tolist() == [0, 0, 1, 1]


@pytest.mark.parametrize("kind", [BetaDose, SigmoidDose])
def test_expanding_keeps_a_subclass(kind):
    own = type("Own", (kind,), {})(0.3, 2.0).expand((4,))
    assert (type(own).__name__, own.batch_shape) == ("Own", (4,))


@pytest.mark.parametrize("params", [(1.2, 2.0), (-0.1, 2.0), (0.5, -1.0)])
def test_beta_dose_validates_its_own_parameters(params):
    with pytest.raises(ValueError, match="mode"):
        BetaDose(*params, validate_args=True)
