"""`explain`: what it finds, and that its text, its table, `predict` and its SQL agree."""

import sqlite3

import duckdb
import numpy as np
import pandas as pd
import pytest
from matplotlib.figure import Figure

import causal_ppl as cp
from causal_ppl.models import Add, Affine, Constant, Multiply, Treated

pytestmark = pytest.mark.filterwarnings("ignore::causal_ppl.CausalWarning")

ODD = 'it\'s "odd"; DROP'


def table(n: int = 1500, seed: int = 0) -> pd.DataFrame:
    rng = np.random.default_rng(seed)
    data = pd.DataFrame({"age": rng.integers(20, 70, n), ODD: rng.normal(size=n)})
    data["region"] = rng.choice(["north", "o'neill", "south", "west"], n)
    data["since"] = pd.Timestamp("2020") + pd.to_timedelta(rng.integers(900, size=n), "D")
    data["t"] = rng.integers(2, size=n)
    effect = 1 + 2 * (data.age >= 50) * data.region.isin(["north", "o'neill"]) + 0.7 * data[ODD]
    effect += 1.5 * (data.since >= "2021-06-01")
    data["y"] = data.t * effect + rng.normal(0, 0.5, n)
    data.loc[rng.random(n) < 0.03, ODD] = np.nan
    return data


def fit(data: pd.DataFrame, covariates=("age", ODD, "region", "since"), **settings) -> cp.NESTER:
    roles = {"treatment": "t", "outcome": "y", "covariates": [*covariates], "progress": False}
    return cp.NESTER(**roles | settings).fit(data)


@pytest.fixture(scope="module")
def model():
    return fit(table())


def test_it_finds_the_parts_with_intervals_that_hold_their_sizes(model):
    found = model.explain()
    parts = found.table
    assert list(parts) == ["estimate", "sd", "lower", "upper", "stability"]
    assert len(parts) == 4 and parts.index[0] == "constant" and (parts.stability > 0.9).all()
    for words, size in (("age >= 50 and region", 2), ("odd", 0.7), ("since >= 2021-0", 1.5)):
        (row,) = (r for r in parts.itertuples() if all(w in r.Index for w in words.split(" and ")))
        assert row.lower < np.sign(row.estimate) * size < row.upper
    assert "where it is missing" in str(found)


def test_fidelity_is_the_share_of_the_effects_variance(model):
    effect = model.effect(table()).estimate
    for most in (1, 2, 8):
        found = model.explain(most)
        share = 1 - (effect - found.predict(table())).var() / effect.var()
        assert len(found.table) <= most and found.fidelity == pytest.approx(share, abs=1e-6)
    assert found.fidelity > 0.95


def test_the_sql_gives_what_predict_does_on_new_missing_and_unseen_values(model):
    rows = table(300, 1).assign(id=range(300))
    rows.loc[:4, "region"], rows.loc[5:9, "age"], rows.loc[10:14, "region"] = None, np.nan, "mars"
    found = model.explain()
    query = found.to_sql("my rows", keep=["id"])
    with sqlite3.connect(":memory:") as lite, duckdb.connect() as duck:
        rows.to_sql("my rows", lite)
        duck.register("my rows", rows)
        results = pd.read_sql(query, lite), duck.sql(query).df()
    lite.close()
    for result in results:
        assert list(result) == ["id", "effect"]
        np.testing.assert_allclose(result.sort_values("id").effect, found.predict(rows))


def test_it_is_saved_and_leads_the_card_and_the_report(model, tmp_path):
    model.save(tmp_path / "model.cppl")
    loaded = cp.load(tmp_path / "model.cppl")
    assert str(loaded.explain()) == str(model.explain())
    assert loaded.explain().to_sql("t") == model.explain().to_sql("t")
    assert loaded.explain(3, data=table(500, 1)[[*model.covariates]]).fidelity > 0.6
    with pytest.raises(ValueError, match="data="):
        loaded.explain(3)
    card = loaded._repr_html_()
    assert card.index("effect of t on y") < card.index("The best single program")
    assert model.report().sections[0].table.index.equals(model.explain().table.index)


def test_it_does_not_depend_on_the_order_of_the_rows():
    program = Add(Constant(), Multiply(Treated(), Affine(columns=["age", ODD], bias=True)))
    texts = {str(fit(rows, program=program).explain()) for rows in (table(), table()[::-1])}
    assert len(texts) == 1


def test_a_linear_programs_slope_keeps_its_least_squares_error():
    data = table().dropna()
    program = Add(Constant(), Multiply(Treated(), Affine(columns=[ODD], bias=True, scale=10.0)))
    row = fit(data, [ODD], program=program).explain().table.iloc[1]
    treated = data[data.t == 1]
    (slope, _), covariance = np.polyfit(treated[ODD], treated.y, 1, cov=True)
    assert [row.estimate, row.sd] == pytest.approx([slope, covariance[0, 0] ** 0.5], rel=0.02)


def test_a_constant_effect_is_one_constant():
    data = table(600).assign(y=lambda d: d.t + np.random.default_rng(1).normal(size=600))
    found = fit(data, ["age", ODD]).explain()
    assert list(found.table.index) == ["constant"]
    assert found.predict(data).nunique() == 1 and "AS effect" in found.to_sql("t")


def test_long_names_are_shortened_and_several_arms_need_one_named():
    name, data = "x" * 150, table().dropna().rename(columns={ODD: "x" * 150})
    data["t"] = np.where(data.t == 1, np.where(data.age % 2, "call", "mail"), "none")
    program = Add(Constant(), Multiply(Treated(), Affine(columns=[name], bias=True)))
    model = fit(data, [name], control="none", program=program)
    found = model.explain(treatment="mail")
    assert 90 < max(map(len, found.table.index)) <= 100 and name in found.to_sql("t")
    assert found.title == "effect of t mail vs none on y"
    with pytest.raises(ValueError, match="pass treatment="):
        model.explain()
    with pytest.raises(ValueError, match="max_parts"):
        model.explain(0, treatment="mail")


def test_bands_read_as_ranges_and_are_saved(tmp_path):
    data = table().assign(band=lambda rows: pd.cut(rows.age, [0, 49, 99]))
    program = Add(Constant(), Multiply(Treated(), Affine(columns=["band"], bias=True)))
    fit(data, ["band"], program=program).save(tmp_path / "model.cppl")
    found = cp.load(tmp_path / "model.cppl").explain()
    assert found.table.index[1] == "if band is '(49, 99]'"
    assert found.predict(data).groupby(data.band).nunique().tolist() == [1, 1]


def test_the_plot_draws_the_means_of_effect(model):
    ax = cp.plot.effects(model, Figure().subplots(), by="region")
    drawn = next(line for line in ax.lines if line.get_label() == "predicted").get_ydata()
    means = model.effect(table()).estimate.groupby(table().region).mean()
    np.testing.assert_allclose(drawn, means, rtol=1e-6)
