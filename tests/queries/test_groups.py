"""What analysts ask of averages: groups and their differences, odds ratios and projections."""

import numpy as np
import pandas as pd
import pytest
from scipy import stats

import causal_ppl as cp
from causal_ppl.models import Add, Affine, Constant

pytestmark = pytest.mark.filterwarnings("ignore::causal_ppl.CausalWarning")


def table(n: int = 3000, seed: int = 0) -> pd.DataFrame:
    rng = np.random.default_rng(seed)
    data = pd.DataFrame({"income": rng.lognormal(10, 0.5, n), "x": rng.normal(size=n)})
    data["plan"], data["t"] = rng.choice([*"abc"], n), rng.integers(2, size=n)
    data["y"] = data.x + data.t * (1 + (data.plan == "c") + 0.5 * data.x) + rng.normal(size=n)
    data["bought"] = (rng.random(n) < 0.2 + 0.2 * data.t) * 1
    return data.assign(old=rng.random(n) < 0.5, shop=rng.integers(8, size=n))


def fit(treatment: str = "t", outcome: str = "y", **settings) -> cp.NESTER:
    roles = {"treatment": treatment, "outcome": outcome, "covariates": ["x", "plan"]}
    program = Add(Constant(), Affine(columns=["x", treatment]))
    return cp.NESTER(**roles, program=program, progress=False, **settings).fit(table())


@pytest.fixture(scope="module")
def model():
    return fit(propensity=0.5)


def test_several_columns_give_the_mean_score_of_each_cell(model):
    found, data = model.average_effect(by=["plan", "old"]).loc[1], table()
    expected = model.cross_fitted().score.groupby([data.plan, data.old]).mean()
    pd.testing.assert_series_equal(found.estimate, expected, check_names=False)
    assert found.index.names == ["plan", "old"]


def test_fifths_are_labelled_by_their_round_ranges(model):
    labels = model.average_effect(by="income").loc[1].index
    ends = np.array([label.replace(",", "").split(" to ") for label in labels], float)
    fifths = table().income.quantile(np.linspace(0, 1, 6))
    np.testing.assert_allclose([*ends[:, 0], ends[-1, 1]], fifths, rtol=0.01)
    assert all(len(label) <= len("100,000 to 100,000") for label in labels)


def test_a_difference_is_welchs_test_on_the_scores(model):
    row = model.group_differences(by="old", reference=False).loc[1, True]
    scores, old = model.cross_fitted().score, table().old
    test = stats.ttest_ind(scores[old], scores[~old], equal_var=False)
    assert row.estimate / row.sd == pytest.approx(test.statistic, rel=0.01)
    assert row.p_value == pytest.approx(test.pvalue, abs=0.01)


def test_it_finds_the_group_that_differs_and_holds_its_level_on_random_ones(model):
    found = model.group_differences(by="plan", reference="a").loc[1]
    assert found.p_value["c"] < 0.001 and found.lower["c"] < 1 < found.upper["c"]
    rng = np.random.default_rng(0)
    placebos = (pd.Series(rng.integers(4, size=3000)) for _ in range(100))
    assert 1 <= sum(model.group_differences(by=own).p_value.min() < 0.05 for own in placebos) <= 11
    with pytest.raises(ValueError, match="is not a group"):
        model.group_differences(by="plan", reference="z")


def test_the_report_compares_groups(model):
    report = model.report(by=["plan", "old"])
    assert "differs by plan and old" in report.findings[1] and "plan is c" in report.findings[1]
    assert "not significantly different" in model.report(by="old").findings[1]


def test_an_odds_ratio_agrees_with_the_two_by_two_table(model):
    row = fit(outcome="bought", propensity=0.5).average_effect(scale="odds_ratio").iloc[0]
    exact = stats.contingency.odds_ratio(pd.crosstab(table().t, table().bought))
    expected = [exact.statistic, *exact.confidence_interval()]
    assert [row.estimate, row.lower, row.upper] == pytest.approx(expected, rel=0.02)
    with pytest.raises(ValueError, match="outcome of 0 and 1"):
        model.average_effect(scale="odds_ratio")


def test_a_named_projection_is_least_squares_on_all_the_scores(model):
    row = model.heterogeneity(covariates=["x"]).loc["projection", 1, "x"]
    line = stats.linregress(table().x, model.cross_fitted().score)
    assert row.estimate == pytest.approx(line.slope, rel=1e-4)
    assert row.sd < 0.8 * model.heterogeneity().sd["projection", 1, "x"]


def test_few_degrees_of_freedom_are_shown(model):
    clustered = fit(propensity=0.5, cluster="shop")
    assert 2 < clustered.average_effect().df[1] <= 7 and "df" not in model.average_effect()
    assert "degrees of freedom" in clustered.report().findings[0]


def test_a_doses_report_leads_with_the_trend_and_only_clear_contrasts():
    data = table(800).assign(y=lambda rows: rows.income / 2e4 + rows.y - rows.x)
    roles = {"treatment": "income", "outcome": "y", "covariates": ["x"], "progress": False}
    program = Add(Constant(), Affine(columns=["x", "income"]))
    report = cp.NESTER(**roles, program=program).fit(data).report(by="old")
    assert report.findings[0].startswith("Each further unit of income raises y")
    assert not any("no clear effect" in sentence for sentence in report.findings)
    assert "Targeting curve" not in report.html
