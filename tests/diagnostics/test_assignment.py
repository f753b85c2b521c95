"""Overlap and balance: each fires on a log built to break it, and is quiet on a sound one."""

import numpy as np
import pandas as pd
import pytest
from scipy.special import expit

import causal_ppl as cp
from causal_ppl.models import Add, Affine, Constant

pytestmark = pytest.mark.filterwarnings("ignore::causal_ppl.CausalWarning")


def logged(slope: float, n: int = 1200) -> pd.DataFrame:
    """`a` confounds, as strongly as `slope` says, and `b` is noise."""
    rng = np.random.default_rng(0)
    data = pd.DataFrame(rng.normal(size=(n, 2)), columns=["a", "b"])
    data["p"] = expit(slope * data.a).clip(1e-6, 1 - 1e-6)
    data["t"] = (rng.random(n) < data.p).astype(int)
    return data.assign(y=data.a + data.t + rng.normal(size=n))


def fit(data: pd.DataFrame, **settings) -> cp.NESTER:
    program = Add(Constant(), Affine(columns=["a", "b", "t"]))
    roles = {"treatment": "t", "outcome": "y", "covariates": ["a", "b"]}
    return cp.NESTER(**roles, program=program, progress=False, **settings).fit(data)


@pytest.fixture(scope="module")
def sound():
    return fit(logged(0.7))


def test_overlap_is_quiet_when_all_kinds_of_subject_get_both_arms(sound):
    table = sound.overlap()
    assert table.index.tolist() == [("t", 0), ("t", 1)]
    assert table.n.tolist() == logged(0.7).t.value_counts().sort_index().tolist()
    assert not table.flagged.any() and not table.clipped.any()


def test_overlap_fires_when_a_covariate_nearly_decides_the_arm():
    table = fit(logged(5.0)).overlap()
    assert table.flagged.all()
    assert table.unsupported.to_numpy() == pytest.approx(0.18, abs=0.07)


def test_weighting_removes_the_imbalance_of_a_confounder(sound):
    table = sound.balance()
    assert table.before[1, "a"] > 0.5 and abs(table.after[1, "a"]) < 0.1
    assert not table.flagged.any()


def test_balance_fires_on_the_confounder_alone_when_the_propensity_is_wrong():
    table = fit(logged(0.25, 4000), propensity=0.5).balance()  # too slightly to be refused
    assert table.flagged.to_dict() == {(1, "a"): True, (1, "b"): False}


def test_both_tables_follow_their_formulas_under_sampling_weights():
    data = logged(0.7).assign(w=np.tile([1.0, 3.0], 600))
    model = fit(data, propensity="p", weights="w")
    data["v"] = data.w / data.p.where(data.t == 1, 1 - data.p)
    arms = [rows for _, rows in data.groupby("t")]
    ess = [rows.v.sum() ** 2 / (rows.v**2).sum() for rows in arms]
    assert model.overlap().ess.tolist() == pytest.approx(ess)
    spread = np.mean([np.cov(rows.a, aweights=rows.w, ddof=0) for rows in arms]) ** 0.5
    for column, weight in (("before", "w"), ("after", "v")):
        control, treated = (np.average(rows.a, weights=rows[weight]) for rows in arms)
        assert model.balance()[column][1, "a"] == pytest.approx((treated - control) / spread, 1e-4)


def test_chance_imbalance_between_randomised_clusters_is_not_flagged():
    rng, data = np.random.default_rng(0), logged(0.0)
    data["school"] = np.arange(len(data)) % 16
    data["t"], data["a"] = data.school % 2, rng.normal(size=16)[data.school]
    row = fit(data, propensity=0.5, cluster="school").balance().loc[1, "a"]
    assert abs(row.after) > 0.2 and not row.flagged
    assert row.sd == pytest.approx((4 / 16) ** 0.5, rel=0.2)


def dosed(slope: float) -> cp.NESTER:
    data = logged(0.0)
    return fit(data.assign(t=slope * data.a + np.random.default_rng(1).normal(size=len(data))))


def test_a_mildly_confounded_dose_is_balanced_by_its_weights():
    model = dosed(0.4)
    row = model.balance().loc["t", "a"]
    assert row.measure == "correlation" and row.before > 0.3 and abs(row.after) < row.before / 2
    assert model.overlap().n.sum() == 1200


def test_dose_overlap_fires_only_when_a_covariate_sets_the_dose():
    assert not dosed(0.0).overlap().flagged.any()
    assert dosed(3.0).overlap().flagged.mean() > 0.8


def test_new_rows_are_diagnosed_in_place_of_the_fitted_ones(sound):
    shifted = logged(2.5, 1000)
    assert sound.overlap(shifted).n.sum() == 1000
    assert sound.balance(shifted).before[1, "a"] > 2 * sound.balance().before[1, "a"]
