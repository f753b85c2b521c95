"""Confounders that only levels, cells, calendars or gaps show."""

import numpy as np
import pandas as pd
import pytest
import torch
from scipy import integrate, special, stats

import causal_ppl as cp
from causal_ppl.inference.fitting.ridge import Ridge, indicators
from causal_ppl.inference.search.level_screening import Between
from causal_ppl.models import Grammar
from causal_ppl.models.clusters import Intercepts

QUICK = Grammar(without=("exp", "kernel", "subset", "if"))
ROWS = 2_400


def confounded(rng, trait, effect=1.0, **columns):
    t = (rng.random(len(trait)) < special.expit(trait)) * 1
    return pd.DataFrame({**columns, "t": t, "y": trait + effect * t + rng.normal(size=len(t))})


def fit(table, **settings):
    names = [name for name in table if name not in ("t", "y", settings.get("cluster"))]
    settings = {"covariates": names, "grammar": QUICK, "progress": False} | settings
    return cp.NESTER(treatment="t", outcome="y", **settings).fit(table)


def stores(seed=0, count=200, label="s{}".format):
    rng = np.random.default_rng(seed)
    store, traits = rng.integers(count, size=ROWS), rng.normal(size=count)
    table = confounded(rng, traits[store], store=[*map(label, store)], x=rng.normal(size=ROWS))
    return table, traits[store]


def within_estimate(table):
    rest = table[["t", "y"]] - table.groupby("store")[["t", "y"]].transform("mean")
    return rest.t @ rest.y / (rest.t @ rest.t)


@pytest.fixture(scope="module")
def by_store():
    table, traits = stores()
    table.loc[:1, "store"] = "kiosk"
    return table, traits, fit(table)


@pytest.mark.parametrize(
    ("label", "settings"), [("s{}".format, {}), (int, {}), (int, {"cluster": "store"})]
)
def test_stores_give_the_within_estimate_as_names_codes_or_clusters(label, settings):
    table = stores(label=label)[0]
    model = fit(table, **settings)
    row = model.average_effect().iloc[0]
    assert row.estimate == pytest.approx(within_estimate(table), abs=0.8 * row.sd)
    assert row.sd < 0.07
    assert model.effect(table).estimate.mean() == pytest.approx(within_estimate(table), abs=0.05)


def test_predictions_hold_each_levels_intercept_and_are_unsure_of_a_new_one(by_store):
    table, traits, model = by_store
    known = model.predict(table, 0)
    assert np.sqrt(np.mean((known.estimate - traits) ** 2)) < 0.35
    assert pd.Series(traits).between(known.lower, known.upper).mean() > 0.9
    with pytest.warns(cp.CausalWarning, match="not seen"):
        new = model.predict(table.head(5).assign(store="elsewhere"), 0)
    assert new.sd.mean() == pytest.approx(traits.std(), rel=0.15)
    assert new.estimate.abs().max() < 0.3


def test_balance_and_sensitivity_see_the_levels(by_store):
    model = by_store[2]
    row = model.balance().loc[1, "levels of store"]
    assert row.before > 0.3
    assert not row.flagged
    for benchmark in (None, "store"):
        assert model.sensitivity(benchmark=benchmark).cf_y[1, "like store"] > 0.3


def test_a_saved_model_predicts_alike_and_names_no_rare_level(by_store, tmp_path):
    table, _, model = by_store
    model.save(tmp_path / "model")
    with pytest.warns(cp.CausalWarning, match="rare or not seen"):
        pd.testing.assert_frame_equal(
            cp.load(tmp_path / "model").predict(table), model.predict(table)
        )
    assert b"kiosk" not in (tmp_path / "model").read_bytes()


def test_a_later_log_is_adjusted_for_stores_that_the_fit_never_saw(by_store):
    later = stores(1, label="new {}".format)[0]
    with pytest.warns(cp.CausalWarning, match="not seen"):
        row = by_store[2].average_effect(later).iloc[0]
    assert row.estimate == pytest.approx(within_estimate(later), abs=row.sd)
    assert row.sd < 0.1


def test_effects_vary_by_level():
    rng = np.random.default_rng(1)
    store, effects = rng.integers(40, size=ROWS), rng.normal(1, 1, 40)
    table = confounded(rng, np.zeros(ROWS), effects[store], store=pd.Categorical(store))
    found = fit(table).effect(table)
    assert np.sqrt(np.mean((found.estimate - effects[store]) ** 2)) < 0.3
    assert pd.Series(effects[store]).between(found.lower, found.upper).mean() > 0.85


def test_a_count_that_acts_as_a_number_gets_no_table():
    rng = np.random.default_rng(2)
    age = rng.integers(20, 70, ROWS)
    assert "for each" not in str(fit(confounded(rng, (age - 45) / 15, age=age)).program_)


@pytest.mark.slow
def test_cells_of_two_categories():
    rng = np.random.default_rng(3)
    a, b = rng.integers(10, size=(2, ROWS))
    trait = rng.normal(size=(10, 10))[a, b]
    model = fit(confounded(rng, trait, a=pd.Categorical(a), b=pd.Categorical(b)))
    assert "for each a and b" in str(model.program_)
    assert model.average_effect().estimate.iloc[0] == pytest.approx(1, abs=0.13)


def test_the_calendar_is_that_of_the_fitted_time_zone():
    rng = np.random.default_rng(4)
    hours = pd.to_timedelta(rng.integers(9_000, size=ROWS), "h")
    when = (pd.Timestamp("2023", tz="UTC") + hours).tz_convert("Asia/Tokyo")
    trait = 2.0 * (when.day_of_week == 6) + (when.hour < 6) - 0.5
    table = confounded(rng, trait, when=when)
    model = fit(table)
    assert model.average_effect().estimate.iloc[0] == pytest.approx(1, abs=0.13)
    found = model.predict(table, 0)
    assert np.abs(found.estimate - trait).max() < 0.5
    elsewhere = table.assign(when=table.when.dt.tz_convert("UTC"))
    pd.testing.assert_frame_equal(model.predict(elsewhere, 0), found)


@pytest.mark.parametrize("kind", ["dates", "prices"])
def test_the_gap_between_two_columns(kind):
    rng = np.random.default_rng(5)
    gap, first = rng.integers(15, size=ROWS), rng.integers(9_000, size=ROWS)
    pair = {"a": first, "b": first + gap}
    if kind == "dates":
        pair = {k: pd.Timestamp("2000") + pd.to_timedelta(v, "D") for k, v in pair.items()}
    table = confounded(rng, np.abs(gap - 7) / 2 - 2, **pair)
    table.loc[::50, "a"] = None
    model = fit(table)
    assert (1, "(b - a)") in model.balance().index
    assert model.average_effect().estimate.iloc[0] == pytest.approx(1, abs=0.15)


def test_a_binary_effect_is_averaged_over_the_clusters():
    rng = np.random.default_rng(6)
    site, intercepts = np.arange(4_000) % 100, rng.normal(0, 2, 100)
    t, base = rng.integers(2, size=4_000), -2.5 + intercepts[site]
    y = (rng.logistic(size=4_000) < base + t) * 1
    table = pd.DataFrame({"site": site, "x": rng.normal(size=4_000), "t": t, "y": y})
    model = fit(table, cluster="site")
    truth = np.mean(special.expit(base + 1) - special.expit(base))
    assert model.effect(table).estimate.mean() == pytest.approx(truth, abs=0.025)
    assert model.predict(table).estimate.mean() == pytest.approx(y.mean(), abs=0.01)


def test_a_policy_is_valued_within_stores():
    table = stores(7, 100)[0]
    settings = {"treatment": "t", "covariates": ["store", "x"], "progress": False}
    policy = cp.CTPM(**settings, maximize=cp.Effect("y")).fit(table)
    row = policy.evaluate().loc["everyone", "y"]
    assert abs(row.estimate - 1) < 2.5 * row.sd < 0.3


@pytest.mark.slow
def test_stores_that_set_their_own_doses():
    rng = np.random.default_rng(11)
    store, traits = rng.integers(60, size=ROWS), rng.normal(size=60)
    dose = traits[store] + 0.5 * rng.normal(size=ROWS)
    y = 2 * traits[store] + 0.5 * dose + rng.normal(size=ROWS)
    table = pd.DataFrame({"store": pd.Categorical(store), "t": dose, "y": y})
    model = fit(table)
    row = model.average_slope().iloc[0]
    assert abs(row.estimate - 0.5) < 2.5 * row.sd < 0.15
    supported = model.predict(table, -1.0).supported
    assert supported[traits[store] > 1].mean() < 0.1
    assert supported[np.abs(traits[store] + 1) < 0.4].all()


def test_many_weak_confounders_are_balanced_and_the_effect_is_moved():
    rng = np.random.default_rng(8)
    x = rng.normal(size=(300, 100))
    trait = x @ rng.normal(size=100) / 10
    table = confounded(rng, trait, **{f"x{j}": column for j, column in enumerate(x.T)})
    model = fit(table.assign(y=table.y + trait))
    row, rows = model.average_effect().iloc[0], model.effect(table)
    assert row.lower < 1 < row.upper < 2
    assert ((rows.lower < 1) & (rows.upper > 1)).mean() > 0.8


def test_quadrature_integrates_out_a_clusters_intercept():
    y, value = torch.tensor([1.0, 1, 1, 0]).double(), torch.tensor([-2.0, -1, 0, 1]).double()

    def heights(v):
        return y * v - torch.nn.functional.softplus(v)

    def score(v):
        return y - v.sigmoid(), v.sigmoid() * (-v).sigmoid()

    def density(b):
        return float((heights(value + b) - heights(value)).sum().exp()) * stats.norm.pdf(b, 0, 2)

    found = Intercepts.of(value, torch.zeros(4).long(), 4.0, score, heights)
    assert float(found.gain) == pytest.approx(np.log(integrate.quad(density, -20, 20)[0]), abs=2e-3)


def test_the_test_between_levels_keeps_its_level_under_unequal_noise():
    rng = np.random.default_rng(9)
    codes = rng.integers(1, 60, 400)
    tests = [Between.of(codes, rng.standard_t(4, 400) * (1 + codes % 5)) for _ in range(1_000)]
    assert np.mean([test.p_value < 0.05 for test in tests]) < 0.07
    shared = Between.of(codes, rng.normal(size=60)[codes] + rng.normal(size=400))
    assert shared.share == pytest.approx(0.5, abs=0.2)


def test_ridge_by_conjugate_gradients_is_the_dense_solution():
    rng = np.random.default_rng(10)
    levels = [indicators(rng.integers(size, size=200), size) for size in (30, 7)]
    dense, weight = 1e3 * rng.normal(size=(200, 3)), rng.random(200)
    ridge, whole = (
        Ridge(dense, levels, weight, np.full(40, 0.1)),
        np.hstack([dense, *(p.toarray() for p in levels)]),
    )
    target = ridge.sums(rng.normal(size=200))
    exact = np.linalg.solve(whole.T * weight @ whole + 0.1 * np.eye(40), target)
    np.testing.assert_allclose(ridge.solve(target), exact, atol=1e-5)
