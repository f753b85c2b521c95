"""Censoring, lost outcomes and instruments: `python -m benchmarks.follow_up errors coverage`."""

import tempfile
import time
from collections.abc import Iterator
from pathlib import Path

import numpy as np
import pandas as pd
from scipy.special import expit

import causal_ppl as cp

from . import designs
from .common import arguments, rate, show
from .designs import Design
from .tasks import DATA, PROB, run_r

ROWS, SEEDS = 2_000, range(7000, 7004)
KEPT = Path(__file__).parent / "peer_results" / "forests.csv"


def _studies(seeds: range = SEEDS) -> Iterator[tuple[str, int, Design]]:
    """Each has rows to fit, and as many again to score."""
    for name, make in (designs.CENSORED | designs.INSTRUMENTED).items():
        for seed in seeds:
            yield name, seed, make(np.random.default_rng(seed), 2 * ROWS)


def _scores(found: pd.DataFrame, study: Design) -> dict:
    truth = study.effect[ROWS:]
    error = np.sqrt(np.mean((found.estimate - truth) ** 2))
    return {
        "error": error,
        "covers": np.mean((found.lower <= truth) & (truth <= found.upper)),
        "width_ratio": (found.upper - found.lower).mean() / (2 * 1.645 * error),
    }


def _ours(study: Design) -> pd.DataFrame:
    started = time.perf_counter()
    model = cp.NESTER(**study.roles, progress=False).fit(study.data[:ROWS])
    return model.effect(study.data[ROWS:], prob=PROB).assign(seconds=time.perf_counter() - started)


def _forest(study: Design) -> pd.DataFrame:
    data, roles = study.data, study.roles
    columns = ["t", "y", roles.get("event") or roles["instrument"], *roles["covariates"]]
    with tempfile.TemporaryDirectory() as folder:
        for name, rows in ("train", data[columns][:ROWS]), ("test", data[columns[3:]][ROWS:]):
            rows.to_csv(f"{folder}/{name}.csv", header=False, index=False)
        run_r("forests.R", folder, PROB, *[roles["horizon"]] if "horizon" in roles else [])
        return pd.read_csv(f"{folder}/effects.csv")


def _table(method: object, seeds: range = SEEDS) -> pd.DataFrame:
    rows = {(name, seed): _scores(method(study), study) for name, seed, study in _studies(seeds)}
    return pd.DataFrame(rows).T.rename_axis(["design", "seed"])


def forests(_: int) -> pd.DataFrame:
    """grf's causal survival and instrumental forests, kept for `errors`."""
    _table(_forest).round(4).to_csv(KEPT)
    return pd.read_csv(KEPT).groupby("design", sort=False).mean()


def errors(_: int) -> pd.DataFrame:
    """The root mean squared error of per-row effects, and their 90% intervals, beside grf's."""
    table = _table(_ours).join(pd.read_csv(KEPT, index_col=[0, 1]).add_suffix("_grf"))
    table = table.groupby("design", sort=False).mean()
    return table.assign(ratio=table.error / table.error_grf)


def seconds(_: int) -> pd.DataFrame:
    """To fit and then score new rows with intervals. Set OMP_NUM_THREADS=1."""
    studies = {name: study for name, _, study in _studies(SEEDS[:1])}
    _ours(studies["type1"])  # the first fit also loads code
    rows = {n: [m(study).seconds.iloc[0] for m in (_ours, _forest)] for n, study in studies.items()}
    return pd.DataFrame(rows, ["NESTER", "grf"]).T.eval("times_faster = grf / NESTER")


def _lost(rng: np.random.Generator, rows: int) -> Design:
    """The treated are lost where the effect is large."""
    x = pd.DataFrame(rng.normal(size=(rows, 4))).add_prefix("x")
    t, effect = rng.binomial(1, expit(x.x1 / 2)), 1 + np.tanh(2 * x.x0)
    y = np.sin(2 * x.x1) + x.x2 + t * effect + rng.normal(size=rows)
    answers = rng.random(rows) < expit(1 - t * x.x0 + x.x2 / 2)
    roles = {"treatment": "t", "outcome": "y", "covariates": list(x), "missing": "at_random"}
    return Design(x.assign(t=t, y=y.where(answers)), roles, effect.to_numpy())


AVERAGES = {
    "informative censoring": lambda rng, rows: designs.informative(rng, rows, 4),
    "lost outcomes": _lost,
    "a strong instrument": lambda rng, rows: designs.instrumented((True, 2), rng, rows, 4),
    "a weak instrument": lambda rng, rows: designs.instrumented((True, 2), rng, rows, 4, 0.17),
}


def _average(kind: str, seed: int) -> pd.Series:
    study = AVERAGES[kind](np.random.default_rng(seed), 800)
    return cp.NESTER(**study.roles, progress=False).fit(study.data).average_effect().iloc[0]


def _covered(kind: str, table: pd.DataFrame) -> dict:
    truth = AVERAGES[kind](np.random.default_rng(0), 1_000_000).effect.mean()
    finite, covers = np.isfinite(table.upper), (table.lower <= truth) & (truth <= table.upper)
    error = (table.estimate - truth)[finite]
    rmse = np.sqrt(np.mean(error**2))
    return {
        "covers": rate(covers),
        "finite": finite.mean(),
        "finite ones cover": rate(covers[finite]),
        "bias": error.mean(),
        "rmse": rmse,
        "width_ratio": (table.upper - table.lower)[finite].mean() / (2 * 1.96 * rmse),
    }


def coverage(repeats: int) -> pd.DataFrame:
    """95% intervals of `average_effect` on 800 rows."""
    seeds = range(8000, 8000 + repeats)
    tables = {kind: pd.DataFrame([_average(kind, seed) for seed in seeds]) for kind in AVERAGES}
    return pd.DataFrame({kind: _covered(kind, table) for kind, table in tables.items()}).T


def real(_: int) -> pd.DataFrame:
    """ACTG 175's mean days to 1,000, and the effect of joining a 401(k) plan on assets."""
    trial, homes = (pd.read_csv(DATA / "real" / f"{n}.csv.gz") for n in ("actg175", "pension"))
    before = ["age", "wtkg", "hemo", "homo", "drugs", "karnof", "oprior", "z30", "preanti", "race"]
    before += ["gender", "str2", "symptom", "cd40", "cd80"]
    traits = ["age", "inc", "educ", "fsize", "marr", "twoearn", "db", "pira", "hown"]
    days = {"treatment": "arms", "control": 0, "outcome": "days", "event": "cens", "horizon": 1000}
    assets = {"treatment": "p401", "instrument": "e401", "outcome": "net_tfa"}
    models = {
        "actg175": cp.NESTER(**days, covariates=before, progress=False).fit(trial),
        "pension": cp.NESTER(**assets, covariates=traits, progress=False).fit(homes),
    }
    return pd.concat({name: model.average_effect() for name, model in models.items()})


if __name__ == "__main__":
    tables = {table.__name__: table for table in (forests, errors, seconds, coverage, real)}
    asked = arguments(__doc__, tables, repeats=100)
    for name in asked.tables:
        show(tables[name].__doc__ or name, tables[name](asked.repeats))
