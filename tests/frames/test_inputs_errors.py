"""Input that must be refused before any training, naming the column, the value and the remedy."""

import numpy as np
import pandas as pd
import pytest
from fixtures.tables import COVARIATES, OFFERS, ctpm, learn, make_catalogue, make_log, nester

import causal_ppl as cp
from causal_ppl.frames import limits
from causal_ppl.inference.estimation.learner import Learner

CLEAN, NEW = make_log(), make_log(120, seed=1)
ROWS = np.arange(len(CLEAN))
ARMS = CLEAN.mailed.map({0: "holdout", 1: "email"})
DAYS = pd.Series(pd.date_range("2021-01-01", periods=len(CLEAN)))
EXTRA = {"covariates": [*COVARIATES, "extra"]}


def changed(name, value, rows=3, source=CLEAN):
    column = source[name].astype(object).mask(source.index < rows, value).infer_objects()
    return source.assign(**{name: column})


def extra(values):
    return CLEAN.assign(extra=values)


def refusal(call, *phrases):
    with pytest.raises((ValueError, TypeError)) as caught:
        call()
    assert [phrase for phrase in phrases if phrase not in str(caught.value)] == []


@pytest.fixture
def untrained(monkeypatch):
    monkeypatch.setattr(Learner, "fit", lambda *_, **__: pytest.fail("Training began."))


@pytest.fixture(scope="module")
def model():
    return nester().fit(CLEAN)


@pytest.fixture(scope="module")
def policy():
    return ctpm(**OFFERS).fit(CLEAN, candidates=make_catalogue())


# The table, the settings, and what the message must say.
FITS = {
    "not a table": (CLEAN.to_numpy(), {}, "ndarray", "DataFrame"),
    "no rows": (CLEAN.head(0), {}, "20 usable rows"),
    "few rows": (CLEAN.head(12), {}, "20 usable rows", "12"),
    "unknown column": (CLEAN, {"covariates": ["age", "spent"]}, "'spent'", "mean 'spend'"),
    "padded name": (CLEAN.rename(columns={"age": "Age "}), {}, "'age'", "'Age '", "rename"),
    "repeated name": (pd.concat([CLEAN, CLEAN.age], axis=1), {}, "'age'", "2 times"),
    "two roles": (CLEAN, {"covariates": ["age", "sales"]}, "'sales'", "covariate", "outcome"),
    "listed twice": (CLEAN, {"covariates": ["age", "age"]}, "'age'", "twice"),
    "no covariates": (CLEAN, {"covariates": []}, "`covariates` is empty"),
    "values for names": (CLEAN, {"covariates": CLEAN[["age"]]}, "column names"),
    "values for a name": (CLEAN, {"weights": CLEAN.age}, "`weights`", "column name"),
    "values for a cluster": (CLEAN, {"cluster": CLEAN.age}, "`cluster`", "column name"),
    "values for a treatment": (CLEAN, {"treatment": CLEAN.mailed}, "`treatment`", "column name"),
    "missing treatment": (changed("mailed", np.nan), {}, "'mailed'", "3 of 240"),
    "blank treatment": (changed("mailed", " ", source=CLEAN.assign(mailed=ARMS)), {}, "3 of 240"),
    "infinite treatment": (changed("mailed", np.inf), {}, "'mailed'", "infinite in 3"),
    "missing outcome": (changed("sales", np.nan), {}, "'sales'", "3 of 240"),
    "infinite outcome": (changed("sales", -np.inf), {}, "'sales'", "infinite in 3"),
    "infinite covariate": (changed("spend", np.inf), {}, "'spend'", "infinite in 3"),
    "constant outcome": (CLEAN.assign(sales=2), {}, "'sales'", "always 2"),
    "outcome in words": (CLEAN.assign(sales=ARMS), {}, "'sales'", "'email'", "Series.map"),
    "no control": (CLEAN.assign(mailed=ARMS), {}, "'email' (", "'holdout' (", "control="),
    "arms 1 and 2": (CLEAN.assign(mailed=CLEAN.mailed + 1), {}, "1 (", "2 (", "control="),
    "unknown control": (CLEAN.assign(mailed=ARMS), {"control": "none"}, "'none'", "'holdout' ("),
    "one arm": (CLEAN.assign(mailed=1), {}, "one arm", "1 (240 rows)"),
    "small arm": (CLEAN.assign(mailed=ROWS < 3), {}, "True (3 rows)", "False (237 rows)"),
    "arm in one cluster": (
        extra(np.where(CLEAN.mailed, -1, ROWS % 4)),
        {"cluster": "extra"},
        *("'extra'", "1 in 1", "0 in 4"),
    ),
    "missing cluster": (extra(np.where(ROWS < 3, None, ROWS)), {"cluster": "extra"}, "3 of 240"),
    "arms spelled twice": (
        CLEAN.assign(mailed=ARMS.mask(ROWS < 9, "Email ")),
        {"control": "holdout"},
        *("'Email '", "'email'"),
    ),
    "arms padded": (
        CLEAN.assign(mailed=ARMS.mask(ROWS < 9, "email ")),
        {"control": "holdout"},
        *("'email '", "'email'"),
    ),
    "levels spelled twice": (changed("region", "North"), {}, "'North'", "'north'"),
    "stray text": (changed("spend", "n/a"), {}, "'spend'", "'n/a'", "na_values="),
    "stray text in a flag": (changed("member", "?"), {}, "'member'", "'?'", "na_values="),
    "stray space in a flag": (changed("member", " "), {}, "'member'", "' '", "na_values="),
    "stray text in the outcome": (changed("sales", "tbc"), {}, "'sales'", "'tbc'"),
    "id": (extra([f"c{row}" for row in ROWS]), EXTRA, "'extra'", "looks like an id"),
    "lists": (extra([[row] for row in ROWS]), EXTRA, "'extra'", "lists"),
    "complex": (extra(ROWS * 1j), EXTRA, "'extra'", "complex"),
    "no overlap": (CLEAN.assign(mailed=CLEAN.age > 45), {}, "no overlap", "'age'"),
    "copy of the treatment": (extra(ARMS), EXTRA, "no overlap", "'extra'"),
    "copy of three arms": (
        extra(CLEAN.offer).assign(mailed=CLEAN.offer),
        {**EXTRA, "control": 12},
        *("no overlap", "'extra'"),
    ),
    "copy of the outcome": (extra(3 - 100 * CLEAN.sales), EXTRA, "'extra' equals 'sales'"),
    "copy of a wild outcome": (
        changed("sales", 1e4, 1).pipe(lambda table: table.assign(extra=table.sales)),
        EXTRA,
        "'extra' equals 'sales'",
    ),
    "propensity of one": (CLEAN, {"propensity": 1}, "no chance of the arm that they got"),
    "propensity in percent": (extra(50.0), {"propensity": "extra"}, "'extra'", "240 rows", "50"),
    "propensity not a number": (CLEAN, {"propensity": np.nan}, "`propensity`", "nan"),
    "negative weights": (extra(ROWS - 2), {"weights": "extra"}, "'extra'", "2 negative"),
    "missing weights": (extra(np.where(ROWS, 1, np.nan)), {"weights": "extra"}, "1 of 240"),
    "too many covariates": (CLEAN, {"covariates": range(1_001)}, "1,001 covariates", "1,000"),
    "too many arms": (
        CLEAN.assign(mailed=[f"arm_{row % 21}" for row in ROWS]),
        {"control": "arm_0"},
        *("21 arms", "limit of 20"),
    ),
}


@pytest.mark.parametrize("make", [nester, ctpm])
@pytest.mark.parametrize("case", FITS)
def test_a_fit_is_refused(untrained, make, case):
    table, settings, *phrases = FITS[case]
    refusal(lambda: make(**settings).fit(table), *phrases)


AMOUNTS = ["{:.2f}", "{:,.2f}", "${:,.0f}", "-$ {:.2f}", "{:.0f}%", "{:.1f} €", "({:.2f})"]
AMOUNTS += ["R$ {:.2f}", "{:.2f} USD", "kr {:.2f}", "{:.0f}kg", "{:.1f} years", "<{:.1f}", "{:.2e}"]
MOMENTS = ["%Y-%m-%d", "%d/%m/%Y", "%m/%d/%y", "%d.%m.%Y", "%d-%b-%y", "%b %d, %Y", "%d %B %Y"]
MOMENTS += ["%A, %B %d, %Y", "%Y-%m-%dT%H:%M:%SZ", "%m:%d", "%j days 00:%m:%d", "%Y年%m月%d日"]


@pytest.mark.parametrize("pattern", AMOUNTS)
@pytest.mark.parametrize("mark", [".", ","])
def test_numbers_held_as_text_are_refused(pattern, mark):
    texts = [pattern.format(value).replace(".", mark) for value in CLEAN.spend]
    refusal(lambda: learn(CLEAN.assign(spend=texts)), "'spend'", repr(texts[0]), "to_numeric")


@pytest.mark.parametrize("pattern", MOMENTS)
def test_dates_held_as_text_are_refused(pattern):
    texts = DAYS[ROWS % 60].dt.strftime(pattern).tolist()
    refusal(lambda: learn(CLEAN.assign(spend=texts)), "'spend'", repr(texts[0]), "to_datetime")


@pytest.mark.parametrize(
    "levels",
    [
        ["1", "2", "3"],
        ["36 months", "60 months"],
        ["1st", "2nd", "3rd"],
        [f"{age}-{age + 4}" for age in range(15, 90, 5)],
        [f"store {number}" for number in range(30)],
        [f"E{number}.9" for number in range(30)],
    ],
)
def test_ordinary_labels_are_not_taken_for_numbers(levels):
    schema = learn(CLEAN.assign(region=np.resize(levels, len(CLEAN))))[0]
    assert set(schema.covariates.encoders[2].common) == set(levels)


TREATED = CLEAN.sort_values("mailed", ascending=False, ignore_index=True)
POLICY_FITS = {
    "missing dose": (changed("discount", np.nan, 3, TREATED), None, "'discount'", "in 3 of"),
    "missing candidate": (changed("offer", np.nan, 3, TREATED), None, "'offer'", "in 3 of"),
    "dose as text": (CLEAN.assign(discount=CLEAN.age.map("{}%".format)), None, "as text", "%'"),
    "constant dose": (CLEAN.assign(discount=5), None, "'discount'", "always 5"),
    "absent candidate": (CLEAN, make_catalogue().drop(12), "'offer'", "12", "catalogue"),
    "repeated id": (CLEAN, make_catalogue().iloc[[0, 1, 2, 2]], "'offer'", "13"),
    "missing id": (CLEAN, make_catalogue().rename({13: np.nan}), "'offer'", "1 of 3"),
    "absent feature": (CLEAN, make_catalogue().add_suffix("s"), "catalogue", "'prices'"),
    "row numbers for ids": (
        CLEAN.assign(offer=CLEAN.offer - 11),
        pd.DataFrame({"id": [2, 0, 1], "price": [7.0, 4.0, 9.5]}),
        "set_index('id')",
    ),
    "too many candidates": (CLEAN, pd.DataFrame({"price": range(10_001)}), "limit of 10,000"),
}


@pytest.mark.parametrize("case", POLICY_FITS)
def test_a_policys_fit_is_refused(untrained, case):
    table, catalogue, *phrases = POLICY_FITS[case]
    catalogue = make_catalogue() if catalogue is None else catalogue
    refusal(lambda: ctpm(**OFFERS).fit(table, candidates=catalogue), *phrases)


def test_a_row_of_totals_is_not_taken_for_a_large_dose(untrained):
    table = pd.concat([CLEAN, CLEAN.sum(numeric_only=True).to_frame().T])
    refusal(lambda: nester(treatment="spend", covariates=["age"]).fit(table), "'spend'", "totals")


def test_sizes_past_the_limits_are_refused(untrained, monkeypatch):
    refusal(lambda: nester(max_depth=limits.MAX_DEPTH + 1).fit(CLEAN), "`max_depth`", "limit of 8")
    refusal(lambda: ctpm(outcomes=range(11)).fit(CLEAN), "12 outcomes", "limit of 10")
    long = make_log(2 * limits.MAX_LEVELS + 2)
    levels = pd.Categorical(long.index // 2)
    refusal(lambda: nester().fit(long.assign(region=levels)), "100,001 levels in 'region'")
    refusal(lambda: nester().fit(long.assign(region=long.index.map("c{}".format))), "like an id")
    wide = long.head(384).assign(
        **{f"c{k}": pd.Categorical(np.arange(384) % 16) for k in range(128)}
    )
    refusal(lambda: nester(covariates=wide.columns[-128:]).fit(wide), "2,048 columns", "of 2,000")
    ids = long.head(4_000).assign(offer=np.arange(4_000) % 201)
    refusal(lambda: ctpm(candidate="offer").fit(ids), "201 candidates", "candidate_features")
    monkeypatch.setattr(limits, "MAX_ROWS", 200)
    refusal(lambda: nester().fit(CLEAN), "240 rows", "limit of 200")


LATER = {
    "absent column": (NEW.drop(columns="age"), "'age'", "not in the data"),
    "repeated column": (pd.concat([NEW, NEW.age], axis=1), "'age'", "2 times"),
    "numbers as text": (NEW.assign(spend=NEW.spend.map("${}".format)), "'spend'", "as text"),
    "dates for numbers": (NEW.assign(spend=DAYS), "'spend'", "holds dates"),
    "infinite": (changed("spend", np.inf, 3, NEW), "'spend'", "infinite in 3"),
    "one row as a Series": (NEW.iloc[0], "Series", "DataFrame"),
}


@pytest.mark.parametrize("case", LATER)
def test_every_method_refuses_bad_rows(model, policy, case):
    table, *phrases = LATER[case]
    for method in (
        *(model.effect, model.predict, model.average_effect, model.average_outcome, model.score),
        *(policy.recommend, policy.evaluate, policy.curves, policy.dose_response, policy.embed),
        *(policy.score, policy.overlap, model.balance, model.heterogeneity, model.sensitivity),
    ):
        refusal(lambda method=method: method(table), *phrases)


def test_later_logs_are_checked_like_the_fitted_one(model, policy):
    for method in (model.average_effect, model.score, policy.evaluate, policy.curves):
        refusal(lambda m=method: m(changed("sales", np.nan, 3, NEW)), "'sales'", "3 of 120")
        refusal(lambda m=method: m(changed("mailed", 7, 3, NEW)), "unknown arm: 7", "0, 1")
    refusal(lambda: policy.evaluate(NEW.assign(offer=99)), "99", "catalogue")


def test_bad_arguments_are_refused(model, policy):
    refusal(lambda: model.effect(NEW, treatment="email"), "'email'", "0, 1")
    refusal(lambda: model.effect(NEW, prob=95), "`prob`", "95")
    refusal(lambda: model.average_effect(by="sales"), "'sales'", "before treatment")
    refusal(lambda: model.average_effect(by="regoin"), "mean 'region'")
    refusal(lambda: model.average_effect(by=NEW.age), "does not cover")
    refusal(lambda: policy.recommend(NEW, candidates=[99]), "99", "11, 12, 13")
    refusal(lambda: policy.recommend(NEW, candidates=[]), "empty")
    refusal(lambda: policy.evaluate(NEW, compare={"mine": NEW.head()}), "'mine'", "index")
    for method in (policy.recommend, policy.evaluate):
        for share in (0, 1.5, -0.1, np.nan, "20%"):
            refusal(lambda m=method, s=share: m(NEW, share=s), "`share`", "(0, 1]", repr(share))
        refusal(lambda m=method: m(NEW, budget={"cost": -1}), "'cost'", "-1")
        refusal(lambda m=method: m(NEW, budget={"spend": 10}), "'spend'", "'sales'")


def test_a_cost_must_cover_every_row_and_candidate(untrained):
    def fit(amount, table=CLEAN):
        return lambda: ctpm(maximize=cp.Effect("sales") - cp.Cost(amount), candidate="offer").fit(
            table
        )

    refusal(fit({11: 1.0, 12: 2.0}), "no amount for 13")
    refusal(fit("spend", changed("spend", np.nan)), "'spend'", "3 of 240")
    refusal(fit(float("inf")), "inf")
