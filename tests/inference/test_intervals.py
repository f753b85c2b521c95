"""Intervals where rows say little: few events, few or uneven clusters, and copies."""

import numpy as np
import pandas as pd
import pytest
import torch
from fixtures.tables import ctpm, make_log, nester
from pandas.testing import assert_frame_equal
from scipy import stats

import causal_ppl as cp
from causal_ppl.inference.estimation.estimates import Estimate, Estimates
from causal_ppl.inference.estimation.rare_events import RareEvents
from causal_ppl.models.families import Bernoulli

pytestmark = pytest.mark.filterwarnings("ignore::causal_ppl.CausalWarning")


def interval(estimate):
    return Estimates.of([estimate], pd.RangeIndex(1)).table(0.95).iloc[0]


@pytest.mark.parametrize("n", [10, 30, 300])
def test_the_interval_of_a_rate_covers_however_few_events_are_expected(n):
    ends = []
    for events in range(n + 1):
        y, weight = (torch.arange(n) < events).double(), torch.full((n,), 1 / n).double()
        rare = RareEvents.of(y[:, None], [Bernoulli()]).error(weight)
        mean = Estimate.mean(y, weight, None)
        row = interval(Estimate(mean.value, mean.influence, float(rare)))
        ends.append((row.lower, row.upper))
    lower, upper = np.transpose(ends)
    rates = np.linspace(0.002, 0.998, 499)[:, None]
    covered = (stats.binom.pmf(range(n + 1), n, rates) * (lower <= rates) * (rates <= upper)).sum(1)
    assert covered.min() > 0.91
    assert 0.945 < covered.mean() < (0.98 if n > 10 else 1)


@pytest.mark.parametrize("flipped", [False, True])
@pytest.mark.parametrize("size", [1, 80])
def test_no_events_in_a_small_arm_are_no_evidence_of_an_effect(flipped, size):
    log = make_log(1500).assign(mailed=[0] * 30 + [1] * 1470, sales=[0] * 1455 + [size] * 45)
    model = nester().fit(log.assign(sales=size - log.sales) if flipped else log)
    for row in (model.average_effect().iloc[0], model.average_effect(target="treated").iloc[0]):
        assert row.lower < 0 < row.upper < 0.25 * size
    assert not model.sensitivity().holds.any()


@pytest.mark.slow
def test_plans_with_no_events_among_their_rows_seldom_exclude_a_true_zero():
    rng, log = np.random.default_rng(1), make_log(12_000)
    log = log.assign(offer=rng.integers(30, size=len(log)), sales=rng.random(len(log)) < 0.005)
    settings = {"treatment": None, "candidate": "offer", "candidate_propensity": "uniform"}
    policy, new = ctpm(**settings, maximize=cp.Effect("sales")).fit(log[:4000]), log[4000:]
    plans = {str(i): pd.DataFrame({"candidate": i}, new.index) for i in range(30)}
    table = policy.evaluate(new, compare=plans).xs("objective", level="quantity").loc[[*plans]]
    assert ((table.lower > 0) | (table.upper < 0)).mean() <= 0.1
    assert table.sd.max() < 0.02


def test_intervals_of_probabilities_stay_inside_their_bounds():
    rng, log = np.random.default_rng(0), make_log(330)
    log["sales"] = np.where(rng.random(330) < 0.02, 1 - log.mailed, log.mailed)
    model, policy = nester().fit(log), ctpm(maximize=cp.Effect("sales"), dose="discount").fit(log)
    values = policy.evaluate().loc[["learned", "everyone", "random"]]
    tables = [model.average_effect(by="region"), model.sensitivity(), model.effect(log), values]
    tables += [policy.curves().table.xs("sales", level="quantity"), policy.dose_response(log)]
    tables.append(
        model.heterogeneity().loc["calibration"].drop("slope", level="term", errors="ignore")
    )
    for table in tables:
        assert table.lower.min() >= -1 and table.upper.max() <= 1
    assert model.average_effect(by="region").upper.max() == 1


def test_a_group_or_an_arm_of_it_in_one_cluster_has_no_interval():
    log = make_log(600)
    log["shop"] = log.index % 12
    log["mailed"] = log.mailed.where(log.shop < 8, (log.shop == 8) * 1)
    model = nester(cluster="shop").fit(log)
    with pytest.warns(cp.CausalWarning, match="fewer than two clusters"):
        sd = model.average_effect(by=pd.cut(log.shop, [-1, 0, 7, 11])).sd
    assert np.isinf(sd).tolist() == [True, False, True]


def test_the_jackknife_covers_when_one_cluster_holds_most_rows():
    rng, hits = np.random.default_rng(0), []
    cluster = torch.tensor([0] * 600 + [*range(1, 21)] * 20)
    for spread in [0.0, 0.3, 1.0] * 200:
        y = torch.tensor(spread * rng.normal(size=21))[cluster] + torch.tensor(
            rng.normal(size=1000)
        )
        row = interval(Estimate.mean(y, torch.ones_like(y), cluster))
        hits.append(row.lower < 0 < row.upper)
    assert np.reshape(hits, (-1, 3)).mean(0).min() > 0.93


def test_equal_clusters_get_the_textbook_interval():
    y = (
        torch.tensor(np.random.default_rng(0).choice([-1.0, 1.0], (8, 5)))
        + torch.arange(8)[:, None] % 2 * 9
    )
    estimate = Estimate.mean(y.flatten(), torch.ones(40).double(), torch.arange(40) // 5)
    assert (estimate.sd, estimate.df) == pytest.approx((stats.sem(y.mean(1)), 7))


def coarse(log):
    return log.assign(age=log.age // 30, spend=log.spend > 1000)


@pytest.mark.parametrize(
    "log",
    [
        make_log(),
        coarse(make_log()).assign(sales=lambda t: t.sales + np.sin(t.index)),
        make_log().assign(sales=lambda t: t.sales > 3),
    ],
    ids=["continuous", "discrete covariates", "binary outcome"],
)
def test_copies_of_rows_count_once(log):
    once, often = (nester().fit(pd.concat([log] * times)) for times in (1, 4))
    assert "720 of 960 rows are exact copies" in often.notes_[0]
    assert_frame_equal(often.average_effect(), once.average_effect(), rtol=0.05)
    assert_frame_equal(often.effect(log), once.effect(log), rtol=0.05, atol=0.01)
    uneven = nester().fit(pd.concat([log, log[:120], log[:60]]))
    assert uneven.average_effect().sd[1] > 0.9 * once.average_effect().sd[1]


def test_copies_in_a_later_log_count_once_and_leave_a_budget_as_it_is():
    policy, new = ctpm().fit(make_log()), make_log(200, seed=1)
    with pytest.warns(cp.CausalWarning, match="exact copies"):
        thrice = policy.evaluate(pd.concat([new] * 3), budget={"cost": 180})
    assert_frame_equal(thrice, policy.evaluate(new, budget={"cost": 60}))


@pytest.mark.parametrize("outcome", ["binary", "whole", "mostly zero"])
def test_rows_that_are_equal_by_chance_all_count(outcome):
    rng, log = np.random.default_rng(0), coarse(make_log(3000))
    spend = (rng.random(3000) < 0.05) * rng.gamma(2, 30, 3000).round(2)
    sales = {"binary": log.sales > 3, "whole": (10 * log.sales + 100 * log.member).round()}
    assert nester().fit(log.assign(sales=sales.get(outcome, spend))).notes_ == ()
