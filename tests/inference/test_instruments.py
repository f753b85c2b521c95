"""Effects on compliers."""

import numpy as np
import pandas as pd
import pytest
import torch
from scipy import special
from scipy.special import expit

import causal_ppl as cp
from causal_ppl.inference.estimation.complier_effects import Compliers
from causal_ppl.inference.estimation.estimates import Estimate, Estimates

pytestmark = pytest.mark.filterwarnings("ignore::causal_ppl.CausalWarning")
ROLES = {"treatment": "t", "outcome": "y", "instrument": "z", "covariates": ["x0", "x1"]}


def offers(count=4_000, seed=0, always=0.2, strength=1.0):
    """Those who always take it do better anyway, and those who gain most comply most."""
    rng = np.random.default_rng(seed)
    rows = pd.DataFrame(rng.normal(size=(count, 2))).add_prefix("x")
    z, kind = rng.binomial(1, expit(rows.x1 / 2)), rng.random(count)
    complies = (kind > always) & (rng.random(count) < strength * expit(0.5 + rows.x0))
    t, effect = (kind < always) | (complies & (z == 1)), 1 + 2 * (rows.x0 > 0)
    y = rows.x1 + t * effect + 2 * (kind < always) + complies + rng.normal(size=count) / 2
    return rows.assign(z=z, t=t * 1, y=y, complies=complies, effect=effect)


LOG = offers()


@pytest.fixture(scope="module")
def model():
    return cp.NESTER(**ROLES).fit(LOG)


def near(table, truth):
    return (np.abs(table.estimate - truth) < 3 * table.sd).all()


def test_the_average_is_over_compliers(model):
    average, compliers = model.average_effect(), LOG[LOG.complies]
    assert near(average, compliers.effect.mean()) and average.sd.item() < 0.1
    assert not near(average, LOG.effect.mean())
    assert abs(average.compliers - LOG.complies.mean()).item() < 3 * average.compliers_sd.item()
    assert near(model.average_effect(by=LOG.x0 > 0), np.array([1, 3]))
    assert near(model.group_differences(by=LOG.x0 > 0), np.array([-2, 2]))
    assert model.cross_fitted().score.mean() == pytest.approx(average.estimate.item())


def test_each_rows_effect_is_found_and_tested(model):
    found = model.effect(LOG)
    assert np.sqrt(np.mean((found.estimate - LOG.effect) ** 2)) < 0.4
    assert LOG.effect.between(found.lower, found.upper).mean() > 0.85
    assert "x0 >" in str(model.explain()) and "among compliers" in str(model.program_)
    checks = model.heterogeneity()
    assert checks.p_value["rate", 1, "qini"] < 0.01
    assert near(checks.loc[[("calibration", 1, "slope")]], 1)
    assert model.sensitivity().estimate.iloc[0] == pytest.approx(model.average_effect().estimate[1])
    assert model.score(offers(1_500, 1)) > 2


def test_differences_in_compliance_are_not_taken_for_differences_in_effect():
    rows = LOG.assign(y=LOG.y + LOG.t * (2 - LOG.effect))
    fit = cp.NESTER(**ROLES).fit(rows)
    assert len(fit.explain().table) == 1 and fit.effect(rows).estimate.std() < 0.2
    assert not fit.heterogeneity().p_value["rate", 1, "qini"] < 0.01


@pytest.mark.slow
@pytest.mark.parametrize("spell", [{0: 1, 1: 0}, {0: "b", 1: "a"}], ids=["reversed", "labelled"])
def test_one_sided_take_up_under_any_coding_with_weights_and_clusters(spell):
    rows = offers(2_000, always=0)
    rows = rows.assign(z=rows.z.map(spell), t=rows.t.map({0: "no", 1: "yes"}))
    rows = rows.assign(shop=rows.index % 80, w=1 + 3 * (rows.x0 < 0))
    fit = cp.NESTER(**ROLES, control="no", weights="w", cluster="shop").fit(rows)
    average = fit.average_effect()
    assert near(average, np.average(rows.effect, weights=rows.w * rows.complies))
    assert average.index.tolist() == ["yes"] and average.compliers.item() > 0.4
    assert fit.effect(rows).estimate.corr(rows.effect) > 0.8


def test_a_weak_instrument_gives_no_confident_answer():
    fit = cp.NESTER(**ROLES).fit(offers(1_000, strength=0.0))
    average, found = fit.average_effect(), fit.effect(LOG)
    assert np.isinf(average[["lower", "upper"]]).all(axis=None)
    assert np.isinf(found.upper).all() and not found.supported.any()
    assert "instrument is weak" in str(fit.report())
    with pytest.raises(ValueError, match="too weak"):
        fit.explain()


def ratio_table(rng, share, count=400):
    noise = rng.normal(size=(2, count))
    take_up = share + noise[0]
    outcome = 2 * share + 0.5 * noise[0] + 0.3 * noise[1]
    weight = torch.ones(count, dtype=torch.float64)
    found = Compliers(*(Estimate.mean(torch.tensor(v), weight, None) for v in (outcome, take_up)))
    estimates = Estimates.of([found.effect], pd.RangeIndex(1))
    estimates = Estimates(**vars(estimates) | {"denominator": np.array([found.fieller_terms]).T})
    return estimates.table(0.95).iloc[0], outcome, take_up


def test_the_interval_ends_where_anderson_and_rubins_test_does():
    row, outcome, take_up = ratio_table(np.random.default_rng(0), 0.2)
    for end in row.lower, row.upper:
        gaps = outcome - end * take_up
        assert abs(gaps.mean()) * 20 / gaps.std() == pytest.approx(special.ndtri(0.975), rel=0.02)
    assert row.upper - row.estimate != pytest.approx(row.estimate - row.lower, rel=0.3)


def test_it_covers_where_the_delta_method_does_not():
    rng = np.random.default_rng(0)
    table = pd.DataFrame([ratio_table(rng, 0.13)[0] for _ in range(1_500)])
    covers = (table.lower < 2) & (table.upper > 2)
    assert covers.mean() > 0.94
    assert ((table.estimate - 2).abs() < 1.96 * table.sd).mean() < covers.mean() - 0.03


@pytest.mark.parametrize(
    ("change", "settings", "message"),
    [
        ({"z": LOG.index % 3}, {}, "instrument needs two values"),
        ({"t": LOG.x0}, {}, "treatment needs two values"),
        ({"z": LOG.z.mask(LOG.index == 0)}, {}, r"\(instrument\) is missing"),
        ({}, {"instrument": "x0"}, "no other role"),
        ({}, {"instrument": "nowhere"}, "nowhere"),
        ({}, {"missing": "at_random"}, "cannot be combined"),
        ({}, {"program": "tarnet"}, "the effect itself"),
    ],
)
def test_a_faulty_instrument_is_refused_by_its_cause(change, settings, message):
    with pytest.raises((ValueError, KeyError), match=message):
        cp.NESTER(**ROLES | settings).fit(LOG.assign(**change))


def test_questions_that_an_instrument_cannot_answer_say_why(model):
    for ask in (
        lambda: model.predict(LOG),
        model.average_outcome,
        lambda: model.average_effect(scale="ratio"),
        lambda: model.average_effect(target="treated"),
        lambda: model.effect(LOG, 0, 1),
    ):
        with pytest.raises(ValueError, match="n instrument"):
            ask()
