"""Fits and averages over a Dask DataFrame agree with those in memory."""

import numpy as np
import pandas as pd
import pytest
import torch
from pandas.testing import assert_frame_equal
from scipy.special import expit

import causal_ppl as cp
from causal_ppl.frames import blocks
from causal_ppl.frames.schema import Roles
from causal_ppl.inference.fitting.gauss_newton import fit_program
from causal_ppl.inference.fitting.updating import equations, updated
from causal_ppl.models.likelihood import Likelihood

dd = pytest.importorskip("dask.dataframe")
pytestmark = pytest.mark.filterwarnings("ignore::causal_ppl.CausalWarning")

ROLES = {"treatment": "t", "covariates": ["x0", "x1", "town"], "progress": False}
GRAMMAR = cp.models.Grammar(without=("subset", "exp", "kernel", "if", "wide"))


@pytest.fixture(autouse=True)
def small_blocks(monkeypatch):
    monkeypatch.setattr(blocks, "BLOCK_ROWS", 2_000)


def table(count=12_000, seed=0, shops=None, by_shop=False):
    """Sorted by arm, so that no partition is like the whole."""
    rng = np.random.default_rng(seed)
    rows = pd.DataFrame(rng.normal(size=(count, 2))).add_prefix("x")
    rows["town"], rows["shop"] = (
        rng.choice(list("abc"), count),
        rng.integers(shops or 1, size=count),
    )
    trait = rng.normal(size=shops or 1)[rows.shop] * bool(shops)
    rows["t"] = rows.shop % 2 if by_shop else rng.binomial(1, expit(rows.x0 + trait))
    rows["effect"] = 1 + rows.x1 / 2
    rows["y"] = rows.x0 + trait + rows.t * rows.effect + rng.normal(size=count)
    return rows.sort_values("t", ignore_index=True)


def both(rows, **settings):
    model = cp.NESTER(**ROLES | {"outcome": "y", "grammar": GRAMMAR} | settings)
    return (cp.NESTER(**model.get_params()).fit(own) for own in (dd.from_pandas(rows, 7), rows))


def assert_agree(found, expected, within=0.25):
    assert found.index.equals(expected.index)
    assert ((found.estimate - expected.estimate).abs() <= expected.sd * 1.5).all()
    np.testing.assert_allclose(found.sd, expected.sd, rtol=within)


def test_blocks_hold_each_row_once_and_are_alike_even_if_rows_repeat():
    rows = table().round().assign(place=range(12_000))
    dealt = blocks.Blocks.of(dd.from_pandas(rows, 7), Roles(("town",), ("y",), "t"))
    found = dealt.map(lambda frame, _: frame, 0, ["place"])
    assert sorted(pd.concat(found).place) == list(range(12_000)) and len(found) == 6
    assert sorted(dealt.sample().place) == sorted(found[0].place)
    assert all(abs(frame.t.mean() - 0.5) < 0.05 for frame in found)


def test_summed_equations_give_the_fit_on_all_rows():
    model = cp.NESTER(**ROLES, outcome="y", grammar=GRAMMAR).fit(table(1_000))
    mixture, log = model._analysis.fitted.models.main, model.encode(table(3_000, 1))

    def likelihood(rows):
        return Likelihood.of(log[rows], log.y[rows, 0], mixture.family)

    best, rng, place = mixture.best, np.random.default_rng(0), torch.arange(3_000)
    first, whole = (
        fit_program(best.program, likelihood(rows), rng, best.start, 2, tune=False)
        for rows in (place[::3], place)
    )
    found = updated(first, [equations(first, likelihood(place[k::3])) for k in (1, 2)], True)
    torch.testing.assert_close(found.mean, whole.mean, atol=1e-6, rtol=0)
    torch.testing.assert_close(found.covariance, whole.covariance, atol=1e-8, rtol=0)


def test_a_fit_uses_all_the_rows(tmp_path):
    rows = table()
    lazy, eager = both(rows)
    assert lazy.n_rows_ == len(rows) and "random" in lazy.notes_[-1]
    assert_agree(lazy.average_effect(), eager.average_effect(), 0.1)
    assert_agree(*(m.average_effect(by="town", target="treated") for m in (lazy, eager)))
    assert lazy.average_effect().n.item() == len(rows)
    found, expected = lazy.effect(rows), eager.effect(rows)
    assert found.sd.mean() < 1.5 * expected.sd.mean()
    assert ((found.estimate - expected.estimate).abs() < 2 * expected.sd).mean() > 0.95
    new = table(seed=1)
    assert_agree(eager.average_effect(dd.from_pandas(new, 5)), eager.average_effect(new), 0.05)
    lazy.save(tmp_path / "model")
    assert_frame_equal(cp.load(tmp_path / "model").average_effect(), lazy.average_effect())
    assert "raises y" in str(lazy.report())
    with pytest.raises(ValueError, match="Cut it into groups"):
        lazy.average_effect(by="x0")


def test_a_frame_of_one_block_gives_the_very_same():
    rows = table(600)
    lazy, eager = both(rows)
    assert_frame_equal(lazy.average_effect(), eager.average_effect())
    assert_frame_equal(lazy.effect(rows), eager.effect(rows))


@pytest.mark.parametrize(
    ("shops", "by_shop"), [(1_500, False), (1_500, True), (40, False), (40, True)]
)
def test_clusters_may_span_partitions(shops, by_shop):
    lazy, eager = both(table(shops=shops, by_shop=by_shop), cluster="shop")
    assert (lazy._analysis.trained.blocks.whole is None) == (shops == 40)
    found = lazy.average_effect()
    assert_agree(found, eager.average_effect())
    assert abs(found.estimate.item() - 1) < 3 * found.sd.item()


@pytest.mark.slow
def test_the_designs_work_in_blocks():
    rows = table(8_000)
    rng = np.random.default_rng(1)
    took = rows.t * (rng.random(len(rows)) < 0.7)
    offers = rows.assign(took=took, y=rows.y - (rows.t - took) * rows.effect)
    times = rows.assign(y=np.exp(rows.y / 3), event=rng.random(len(rows)) < 0.8)
    for data, settings in (
        (offers, {"instrument": "t", "treatment": "took"}),
        (times, {"event": "event", "horizon": 2}),
    ):
        lazy, eager = both(data, **settings)
        assert_agree(lazy.average_effect(), eager.average_effect())


@pytest.mark.slow
def test_a_policy_is_valued_on_all_rows_with_its_budget_shared_out():
    rows, new = table(), table(seed=1)
    goal, lazy = cp.Effect("y") - cp.Cost(1), dd.from_pandas(new, 5)
    policy = cp.CTPM(**ROLES, maximize=goal).fit(dd.from_pandas(rows, 7))
    budget, learned = {"cost": 2_400}, [("learned", "objective")]
    for by in None, "town":
        found, expected = (policy.evaluate(own, budget=budget, by=by) for own in (lazy, new))
        wanted = expected.index.get_level_values("quantity") == "objective"
        assert_agree(found[wanted], expected[wanted])
    own, best = policy.evaluate(budget=budget), (rows.effect - 1).nlargest(2_400).sum() / len(rows)
    assert own.estimate["learned", "share"] == pytest.approx(0.2, abs=0.005)
    assert abs(own.estimate[learned] - best).item() < 3 * own.sd[learned].item() < 0.04
    halves = dd.from_pandas(new.assign(side=new.x0 > 0), 5)
    capped = policy.evaluate(halves, at_most={"side": {True: 600, False: 600}})
    assert capped.estimate["learned", "share"] == pytest.approx(0.1, abs=0.005)
    with pytest.raises(ValueError, match="in memory"):
        policy.evaluate(lazy, eligible=new.x0 > 0)
