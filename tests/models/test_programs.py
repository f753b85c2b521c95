"""Primitives compute what they say, and the fast path equals the Pyro model."""

from dataclasses import replace

import numpy as np
import pyro
import pytest
import torch
from fixtures.engine import likelihood_of, linear, make_log
from pyro import poutine
from pyro.infer import Predictive
from scipy import stats

from causal_ppl.frames.features import TREATED
from causal_ppl.frames.log import Shortlists
from causal_ppl.inference.fitting import jacobians
from causal_ppl.inference.fitting.gauss_newton import Start, fit_program
from causal_ppl.models import (
    Add,
    Affine,
    ArmPropensity,
    CandidatePropensity,
    Constant,
    Divide,
    DosePropensity,
    Exp,
    IfThenElse,
    Inputs,
    Kernel,
    Match,
    Multiply,
    OutcomeModel,
    Program,
    ShiftedCurve,
    Subset,
    Subtract,
    Transform,
    Treated,
    TwoTowers,
)
from causal_ppl.models.factors import ABOVE, FALL, IF_TREATED, LINE, Factor
from causal_ppl.models.families import Noise
from causal_ppl.models.family_names import FAMILIES, choose_family
from causal_ppl.models.likelihood import log_joint
from causal_ppl.models.primitive import Positions, View
from causal_ppl.models.rules import Rules

X = range(3)
RULES = [(Factor(0, ABOVE, 0.2), Factor(1, FALL, 0.5)), (IF_TREATED, Factor(2, LINE, 0.0))]


def every_primitive():
    shared = Affine(columns=X)
    gate = IfThenElse(Subset(columns=X), Exp(shared), Divide(shared, Subset(shared, columns=X)))
    rest = Subtract(Transform(columns=X), Multiply(Treated(), Affine(columns=X)))
    acting = Positions((0, 2, TREATED))
    smooth = Multiply(Kernel(columns=acting), Subset(Match(columns=acting), columns=acting))
    return Program(Add(Constant(), gate, rest, shared, smooth, Rules(rules=RULES)))


def random_point(program):
    return torch.tensor(np.random.default_rng(0).normal(0, 0.5, program.size))


@pytest.mark.parametrize(("beta", "error"), [(None, 0.0), (50.0, 1e-6)])
def test_the_papers_xor_program_computes_xor(beta, error):
    # A smooth gate is one half at exactly zero, so its thresholds sit between the integers.
    shift = 0.0 if beta is None else -0.5
    weights = [[1, 1, shift], [1, 1, -1 + shift], [0, 0, 0], [1, 1, 0], [0, 0, 0]]
    nodes = [Affine(columns=range(2), bias=True) for _ in weights]
    inner = IfThenElse(*nodes[1:4], beta=beta)
    program = Program(IfThenElse(nodes[0], inner, nodes[4], beta=beta))
    values = {n: {"weight": torch.tensor(w).float()} for n, w in zip(nodes, weights, strict=True)}
    x = torch.tensor([[0.0, 0], [0, 1], [1, 0], [1, 1]])
    result = program.compute(values, Inputs(x, torch.zeros(4, 2)))
    np.testing.assert_allclose(result, [0, 1, 1, 0], atol=error)


def test_the_gate_hardens_as_beta_grows():
    parts = torch.tensor([0.3]), torch.ones(1), torch.zeros(1)
    gates = [IfThenElse(*[Constant()] * 3, beta=b).compute({}, None, *parts) for b in (1, 10, 100)]
    assert gates[0] < gates[1] < gates[2] == pytest.approx(1)


def test_division_and_exp_cannot_blow_up():
    huge = torch.tensor([-1e6, 0.0, 1e6])
    assert Divide().compute({}, None, torch.ones(3), huge).abs().max() <= 10 + 1e-5
    assert Exp().compute({"rate": torch.tensor(2.0)}, None, huge).isfinite().all()


def test_a_link_with_no_rate_prints_the_nearly_straight_line_that_it_computes():
    inner = Constant()
    link = Exp(inner)
    values = {link: {"rate": torch.tensor(0.0)}, inner: {"weight": torch.tensor([2.0])}}
    assert link.describe(View(values, None), 1.0) == "2"


def test_a_kernels_prior_covariance_is_near_the_squared_exponential():
    program = Program(Kernel(columns=range(2)))
    x = torch.tensor([[0.0, 0], [0.5, 0], [0, 1], [1, -1], [0.7, 0.7]], dtype=torch.float64)
    waves = jacobians.jacobian(program, torch.ones(program.size), Inputs(x, 0 * x))[2:]
    np.testing.assert_allclose(waves.T @ waves[:, 0], (-x.square().sum(1) / 2).exp(), atol=0.1)


def test_a_node_used_twice_has_one_set_of_parameters():
    node = Affine(columns=X)
    assert Program(Add(node, Exp(node))).size == 3 + 1


def test_jacobian_matches_autograd():
    program, inputs = every_primitive(), make_log(linear, n=20).inputs()
    flat = random_point(program)
    expected = torch.autograd.functional.jacobian(
        lambda p: program.compute(program.unpack(p), inputs), flat
    )
    torch.testing.assert_close(jacobians.jacobian(program, flat, inputs), expected.T)


def test_no_rows_have_an_empty_jacobian():
    program = Program(ShiftedCurve(Affine(columns=X), low=0.0, high=1.0))
    inputs = make_log(linear)[:0].inputs()
    assert jacobians.jacobian(program, random_point(program), inputs).shape == (program.size, 0)


def test_crossing_subjects_with_actions_equals_listing_the_pairs():
    program, log = every_primitive(), make_log(linear, n=20)
    values = program.unpack(random_point(program))
    crossed = program.compute(values, Inputs(log.x.double()[:, None], log.options[None]))
    listed = [program.compute(values, log.given(option).inputs()) for option in (0, 1)]
    torch.testing.assert_close(crossed, torch.stack(listed, 1))


def test_shortlists_of_shared_actions_give_what_their_own_tables_do():
    log, place = make_log(linear, n=20), torch.randint(2, (20, 3), generator=torch.Generator())
    program = every_primitive().plus(TwoTowers(subject=3, action=2, units=4))
    values = program.unpack(random_point(program))
    shared = Shortlists.of(log.x.double()[:, None], log.options, place)
    found, expected = (program.compute(values, own) for own in (shared, Inputs(*shared)))
    torch.testing.assert_close(found, expected)


@pytest.mark.parametrize("name", FAMILIES)
def test_the_fast_log_joint_equals_the_traced_one(name):
    log = make_log(lambda x, t, rng: rng.integers(2, size=40), n=40, cluster=np.arange(40) // 5)
    log = replace(log, weight=torch.linspace(0.5, 1.5, 40, dtype=torch.float64))
    program, likelihood = every_primitive(), likelihood_of(log, FAMILIES[name])
    flat, precision, noise = (
        random_point(program),
        program.prior_precision(),
        likelihood.first_noise(),
    )
    model = OutcomeModel(program, precision, likelihood.family, noise, log)
    point = {site.name: flat[site.span].reshape(site.prior.shape) for site in program.sites}
    traced = poutine.trace(poutine.condition(model, point)).get_trace().log_prob_sum()
    torch.testing.assert_close(log_joint(program, flat, precision, likelihood, noise), traced)


@pytest.mark.parametrize("name", FAMILIES)
def test_each_familys_score_is_the_derivative_of_its_likelihood(name):
    y, family = torch.tensor([0.0, 1, 1], dtype=torch.float64), FAMILIES[name](0.3)
    value = torch.tensor([-1.0, 0.2, 2], dtype=torch.float64, requires_grad=True)
    scale = torch.full_like(y, 0.7)
    family.distribution(value, scale, 4.0).log_prob(y).sum().backward()
    torch.testing.assert_close(family.score(value, y, scale, 4.0)[0], value.grad)


def test_auto_family_fits_means():
    rng = np.random.default_rng(0)
    outcomes = {
        "bernoulli": rng.integers(2, size=5000),
        "count": rng.negative_binomial(2, 0.5, 5000),
        "normal": (rng.random(5000) < 0.01) * rng.lognormal(4, 1, 5000).round(),
    }
    for name, y in outcomes.items():
        assert choose_family(torch.tensor(y).double(), "auto", "y").name == name


@pytest.mark.parametrize("clustered", [False, True])
def test_a_linear_fit_has_the_closed_form_posterior_and_marginal_likelihood(clustered):
    groups = np.arange(60) // 6
    log = make_log(linear, n=60, cluster=groups if clustered else None)
    likelihood, program = likelihood_of(log), Program(Affine(columns=X, scale=0.7, bias=True))
    noise = Noise(torch.full((2,), 0.8, dtype=torch.float64), cluster_variance=0.3)
    fit = fit_program(program, likelihood, np.random.default_rng(0), Start(noise=noise), tune=False)
    design, y = np.column_stack([log.x, np.ones(60)]), likelihood.y.numpy()
    errors = 0.64 * np.eye(60) + clustered * 0.3 * (groups[:, None] == groups)
    covariance = np.linalg.inv(design.T @ np.linalg.solve(errors, design) + np.eye(4) / 0.49)
    np.testing.assert_allclose(fit.covariance, covariance, atol=1e-8)
    np.testing.assert_allclose(
        fit.mean, covariance @ design.T @ np.linalg.solve(errors, y), atol=1e-7
    )
    marginal = stats.multivariate_normal(cov=errors + 0.49 * design @ design.T)
    assert fit.loss == pytest.approx(-marginal.logpdf(y), abs=1e-5)


def test_the_balance_penalty_brings_the_arms_representations_together():
    log = make_log(linear, n=300)
    log = replace(log, option=(log.x[:, 0] + 0.5 * log.x[:, 2] > 0).long())
    gaps = []
    for balance in (1e-6, 10.0):
        node = Transform(columns=X, balance=balance)
        fit = fit_program(Program(node), likelihood_of(log), np.random.default_rng(0))
        hidden = node.layer(fit.program.unpack(fit.mean)[node], log.inputs())
        gaps.append((hidden[:, log.treated].mean(1) - hidden[:, ~log.treated].mean(1)).norm())
    assert gaps[1] < 0.2 * gaps[0]


def test_a_primitive_is_a_pyro_model_that_leaves_the_store_alone():
    inputs, before = make_log(linear, n=5).inputs(), set(pyro.get_param_store())
    sites = poutine.trace(Exp(Affine(columns=X))).get_trace(inputs, "effect_").stochastic_nodes
    assert sites == ["effect_affine_0_weight", "effect_exp_0_rate"]
    assert set(pyro.get_param_store()) == before


def test_propensity_models_sample_their_choices():
    x, points = torch.randn(6, 3), torch.linspace(-1, 1, 4)
    models = {
        "treated": (ArmPropensity(Affine(columns=X)), 2),
        "candidate": (CandidatePropensity(3, torch.eye(5), torch.ones(5) / 5), 5),
        "dose": (DosePropensity(3, DosePropensity.describe(points), torch.ones(4) / 4), 4),
    }
    for site, (model, count) in models.items():
        draws = Predictive(model, num_samples=50)(x)[site]
        assert draws.shape == (50, 6)
        assert set(draws.unique().tolist()) == set(range(count))


def test_curvature_that_rounding_made_indefinite_still_factorises():
    curvature = 1e8 * torch.tensor([[1.0, 1.00005], [1.00005, 1.0]], dtype=torch.float64)
    factor = jacobians.factorised(curvature, torch.ones(2, dtype=torch.float64))
    torch.testing.assert_close(factor @ factor.T, curvature + torch.eye(2))
    assert curvature[0, 0] == pytest.approx(1e8, rel=1e-3)
