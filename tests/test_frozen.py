"""Deciding each row by itself, and under new prices."""

import pickle

import numpy as np
import pandas as pd
import pytest
import torch
from fixtures.campaign import ARMS, NEW, PROFIT, learn, subjects
from fixtures.tables import OFFERS, ctpm, make_catalogue, make_log
from pandas.testing import assert_frame_equal, assert_series_equal

import causal_ppl as cp
from causal_ppl import tracing
from causal_ppl.frames.single_rows import RowEncoder

LIMITS = {
    "budget": {"cost": 450},
    "capacity": {"visit": 60},
    "at_least": {"region": {"south": 400}},
}


@pytest.fixture(scope="module")
def frozen(channels):
    return channels.freeze(NEW, **LIMITS)


def one_by_one(frozen, table):
    return pd.concat(map(frozen.recommend, table.to_dict("records")), ignore_index=True)


def test_those_chosen_in_the_batch_are_chosen_alone(channels, frozen):
    batch, alone = channels.recommend(NEW, **LIMITS), one_by_one(frozen, NEW)
    given = [plan.candidate.where(plan.treat, "none") for plan in (batch, alone)]
    assert (given[0] != given[1]).sum() <= 6
    assert_frame_equal(alone, frozen.recommend(NEW), atol=1e-5)
    assert_frame_equal(frozen.recommend(NEW.iloc[[7]]), alone.iloc[[7]], atol=1e-5)


def test_new_subjects_use_the_limits_at_the_same_rate(frozen):
    later = subjects(20_000, seed=3)
    plan = frozen.recommend(later).query("treat")
    assert plan.effect_cost.sum() == pytest.approx(4_500, rel=0.1)
    assert (later.region[plan.index] == "south").sum() == pytest.approx(4_000, rel=0.1)


def test_a_price_is_what_one_more_unit_would_add(channels):
    totals = [
        channels.recommend(NEW, budget={"cost": budget}).query("treat").score.sum()
        for budget in (400, 500)
    ]
    price = channels.freeze(NEW, budget={"cost": 450}).prices["budget", "cost"]
    assert price == pytest.approx((totals[1] - totals[0]) / 100, rel=0.05)


def test_equal_subjects_share_a_limit_by_lot(channels):
    same = NEW.assign(a=1.0, b=0.0, region="west")
    frozen = channels.freeze(same, share=0.3)
    assert frozen.recommend(same).treat.mean() == pytest.approx(0.3, abs=0.04)
    assert one_by_one(frozen, same[:1_000]).treat.mean() == pytest.approx(0.3, abs=0.08)


def test_eligibility_is_never_forgotten(channels):
    frozen = channels.freeze(NEW, share=0.2, eligible=NEW.b > 0)
    with pytest.raises(ValueError, match="eligible=True"):
        frozen.recommend(NEW)
    treat = frozen.recommend(NEW, eligible=NEW.b > 0).treat
    assert treat.sum() == treat[NEW.b > 0].sum() == pytest.approx(400, abs=2)


def test_it_saves_loads_and_pickles(frozen, tmp_path):
    frozen.save(tmp_path / "frozen")
    for other in (cp.load(tmp_path / "frozen"), pickle.loads(pickle.dumps(frozen))):
        assert_series_equal(other.prices, frozen.prices)
        assert_frame_equal(one_by_one(other, NEW[:50]), frozen.recommend(NEW[:50]), atol=1e-5)


@pytest.mark.slow
def test_one_row_of_any_kinds_is_read_as_in_a_table():
    rng, log = np.random.default_rng(1), make_log(600)
    log["joined"] = pd.Timestamp("2020", tz="Europe/Paris") + pd.to_timedelta(
        rng.integers(20_000, size=600), "h"
    )
    log["seen"] = log.joined + pd.to_timedelta(rng.integers(30, size=600), "D")
    log["store"] = rng.integers(30, size=600)
    log["sales"] += 4 * np.sin(7 * log.store) * log.mailed
    log = log.assign(
        spend=log.spend.mask(log.index % 9 == 0), fee=rng.random(600), open=log.age < 65
    )
    covariates = ["age", "spend", "region", "member", "joined", "seen", "store"]
    policy = ctpm(**OFFERS, covariates=covariates, maximize=cp.Effect("sales") - cp.Cost("fee"))
    frozen = policy.fit(log, candidates=make_catalogue()).freeze(log, share=0.4, eligible="open")
    assert_frame_equal(one_by_one(frozen, log[:80]), frozen.recommend(log[:80]), atol=1e-4)
    assert frozen._live.run != frozen._live._tables
    schema = policy._fit.schema
    encoder = RowEncoder(schema.covariates, schema.groupings, set(range(len(schema.groupings))))
    codes = np.concatenate([encoder.encode(row)[1] for row in log[:80].to_dict("records")])
    assert np.array_equal(codes, schema.read_subjects(log[:80], False)[1].levels)
    row = log.iloc[0].to_dict()
    with pytest.warns(cp.CausalWarning, match="not seen"):
        assert not frozen.recommend(row | {"region": "east"}).supported.item()
    with pytest.raises(TypeError, match="'age' must hold numbers"):
        frozen.recommend(row | {"age": "old"})
    with pytest.raises(ValueError, match="'fee' is not in the data"):
        frozen.recommend({name: row[name] for name in covariates})


def test_a_recording_repeats_changes_in_place_and_notices_branches():
    def function(x):
        total, twice = torch.zeros(2), x * 2
        total += twice
        again = (x * 2).sub_(1)
        return total + (again if (x > 0).all() else 0), twice

    run = tracing.recorded(function, torch.ones(2))
    for x in (torch.tensor([3.0, 4.0]), torch.tensor([0.5, 2.0])):
        torch.testing.assert_close(run(x), function(x))
    with pytest.raises(tracing.Diverged):
        run(-torch.ones(2))
    assert tracing.recorded(lambda x: (x * float(x[0]),), torch.ones(2)) is None


@pytest.mark.slow
def test_new_prices_decide_as_a_refit_would_and_leave_the_old_policy(channels, tmp_path):
    before, objective = channels.recommend(NEW), 2 * cp.Effect("y") - cp.Cost(ARMS | {"call": 4.0})
    changed, refit = (
        channels.reprice(maximize=objective),
        learn(subjects(2_500, logged=True), maximize=objective),
    )
    plan = changed.recommend(NEW)
    assert (plan.candidate == refit.recommend(NEW).candidate).mean() > 0.97
    assert (plan.candidate == before.candidate).mean() < 0.8
    assert np.allclose(
        plan.score, 2 * plan.effect_y - plan.candidate.map(ARMS | {"call": 4.0}), atol=1e-5
    )
    assert np.allclose(changed.evaluate().estimate, refit.evaluate().estimate, atol=0.05)
    assert_frame_equal(channels.recommend(NEW), before)
    assert_frame_equal(changed.reprice(maximize=PROFIT).recommend(NEW), before, atol=1e-5)
    changed.save(tmp_path / "policy")
    assert_frame_equal(cp.load(tmp_path / "policy").recommend(NEW), plan)


def test_a_cost_may_become_a_column_but_an_outcome_must_have_been_modelled(channels):
    changed = channels.reprice(maximize=cp.Effect("y") - cp.Cost("fee"))
    plan = changed.recommend(NEW.assign(fee=np.where(NEW.b > 0, 100, 1)), budget={"cost": 300})
    assert plan.treat.sum() == plan.treat[NEW.b <= 0].sum() == 300
    with pytest.raises(ValueError, match="'b' was not modelled"):
        channels.reprice(maximize=cp.Effect("b"))
