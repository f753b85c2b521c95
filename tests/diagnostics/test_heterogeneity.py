"""The tests of heterogeneity. Their level and power at length are in benchmarks/."""

import numpy as np
import pandas as pd
import pytest

import causal_ppl as cp

ROLES = {"treatment": "t", "covariates": ["age", "noise", "site"], "propensity": 0.5}


def trial(slope: float, n: int = 1000, seed: int = 0) -> pd.DataFrame:
    """The effect is 1 at the age of 50, and grows by `slope` a year."""
    rng = np.random.default_rng(seed)
    data = pd.DataFrame(
        {
            "age": rng.uniform(30, 70, n),
            "noise": rng.normal(size=n),
            "site": rng.choice(["north", "south", "west"], n),
            "t": rng.integers(2, size=n),
        }
    )
    effect = 1 + slope * (data.age - 50)
    return data.assign(y=data.noise + data.t * effect + rng.normal(size=n))


def fit(data: pd.DataFrame, **settings) -> cp.NESTER:
    return cp.NESTER(**ROLES, outcome="y", progress=False, **settings).fit(data)


@pytest.fixture(scope="module")
def varying():
    return fit(trial(0.1))


def test_it_fires_on_an_effect_that_varies(varying):
    table = varying.heterogeneity()
    assert (table.loc["rate"].p_value < 0.001).all() and (table.loc["rate"].lower > 0).all()
    assert table.loc["calibration", 1].estimate["slope"] == pytest.approx(1, abs=0.3)


def test_it_is_quiet_on_a_constant_effect():
    assert fit(trial(0.0)).heterogeneity().p_value["rate", 1, "qini"] > 0.01


@pytest.mark.slow
def test_a_false_ranking_is_rejected_at_the_stated_level(varying):
    tests = [varying.heterogeneity(trial(0.0, 300, seed)) for seed in range(1, 101)]
    p_values = np.array([table.p_value["rate", 1, "qini"] for table in tests])
    assert (p_values < 0.05).mean() <= 0.05 + 3 * (0.05 * 0.95 / 100) ** 0.5
    assert (p_values < 0.5).mean() == pytest.approx(0.5, abs=0.15)


def test_the_estimates_match_the_truth_in_the_datas_units(varying):
    table = varying.heterogeneity(trial(0.1, 20_000, 1), prob=0.999)
    # The top share q of a uniform effect on [-1, 3] is 2 (1 - q) above the mean.
    truths = {
        ("curve", 1, 0.25): 1.5,
        ("rate", 1, "qini"): 1 / 3,
        ("rate", 1, "autoc"): 0.95,
        ("calibration", 1, "group 5"): 2.6,
        ("projection", 1, "age"): 0.1,
        ("projection", 1, "noise"): 0.0,
    }
    for key, truth in truths.items():
        assert table.lower[key] < truth < table.upper[key], key
    assert table.sd["projection", 1, "age"] < 0.005


def test_fitted_rows_are_never_tested_against_the_fit_that_saw_them(varying):
    data = trial(0.1)
    pd.testing.assert_frame_equal(varying.heterogeneity(data), varying.heterogeneity())
    with pytest.raises(ValueError, match="not held out"):
        varying.heterogeneity(pd.concat([data, trial(0.1, seed=1)]))


def test_a_category_is_projected_against_its_last_level(varying):
    terms = varying.heterogeneity(covariates=["site"]).loc["projection", 1].index
    assert terms.tolist() == ["site == 'north'", "site == 'south'"]
    with pytest.raises(ValueError, match="Use some of 'age'"):
        varying.heterogeneity(covariates=["y"])


def test_a_constant_prediction_ranks_nobody():
    program = cp.models.Add(cp.models.Constant(), cp.models.Affine(columns=["noise", "t"]))
    table = fit(trial(0.1), program=program).heterogeneity()
    assert (table.loc["rate"].estimate == 0).all() and (table.loc["rate"].p_value == 1).all()


@pytest.mark.slow
def test_copies_of_a_row_in_one_cluster_add_no_certainty():
    model = fit(trial(0.1, 400).assign(who=range(400)), cluster="who")
    once = trial(0.1, 400, 1).assign(who=range(400))
    alone, copied = (model.heterogeneity(rows) for rows in (once, pd.concat([once] * 4)))
    assert copied.loc["rate"].sd.tolist() == pytest.approx(alone.loc["rate"].sd.tolist(), rel=1e-3)


def test_too_few_rows_are_refused(varying):
    with pytest.raises(ValueError, match="needs 100 rows"):
        varying.heterogeneity(trial(0.1, 50, 1))


def test_a_policy_is_tested_on_its_own_ranking():
    gain = cp.Effect("y") - cp.Cost(1.0)
    policy = cp.CTPM(**ROLES, maximize=gain, restarts=1, progress=False).fit(trial(0.1))
    table = policy.heterogeneity()
    assert table.p_value["rate", "learned", "qini"] < 0.001
    groups = table.loc["calibration", "learned"]
    assert groups.upper["group 1"] < 0 < groups.lower["group 5"]
    assert policy.heterogeneity(trial(0.0, seed=1)).p_value["rate", "learned", "qini"] > 0.01
