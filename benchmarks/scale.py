"""Each operation's time and memory as rows grow: `python -m benchmarks.scale nester`.

Run it alone, and give each memory table a process of its own, since it reads the process's peak.
"""

import multiprocessing
import re
import subprocess
import sys
import tempfile
from concurrent.futures import ProcessPoolExecutor
from functools import partial
from pathlib import Path

import numpy as np
import pandas as pd
import torch

import causal_ppl as cp

from .common import arguments, ctpm, show
from .speed import timed

SIZES = (20_000, 200_000)


def _shared(model, folder: str) -> dict:
    path = Path(folder, "model.cppl")
    calls = {
        name: getattr(model, name)
        for name in ("overlap", "balance", "heterogeneity", "sensitivity", "to_arviz", "report")
    }
    return calls | {"save": lambda: model.save(path), "load": lambda: cp.load(path)}


def _nester_calls(n: int, folder: str):
    study = cp.datasets.make_study("interactions", n, n_covariates=25, random_state=1000)
    model, data = cp.NESTER(**study.roles, progress=False), study.data
    return {
        "fit": lambda: model.fit(data),
        "effect, one row": lambda: model.effect(data.head(1)),
        "effect": lambda: model.effect(data),
        "predict": lambda: model.predict(data),
        "average_effect": model.average_effect,
        "average_effect, by": lambda: model.average_effect(by="x1"),
        "group_differences": lambda: model.group_differences(by="x1"),
        "average_outcome": model.average_outcome,
        "cross_fitted": model.cross_fitted,
        "explain": model.explain,
        **_shared(model, folder),
    }


def _ctpm_calls(n: int, folder: str):
    market = cp.datasets.make_market("segments", n, random_state=1000)
    new = cp.datasets.make_market("segments", n, random_state=1001).log
    policy = cp.CTPM(
        **market.roles, maximize=cp.Effect("revenue") - cp.Effect("cost"), progress=False
    )
    return {
        "fit": lambda: policy.fit(market.log, candidates=market.candidates),
        "recommend, one row": lambda: policy.recommend(new.head(1)),
        "recommend": lambda: policy.recommend(new),
        "recommend, budget": lambda: policy.recommend(new, budget={"cost": 0.1 * n}),
        "evaluate": lambda: policy.evaluate(new),
        "recommend, explore": lambda: policy.recommend(new, explore=0.1),
        "curves": lambda: policy.curves(new),
        "freeze": lambda: policy.freeze(new, budget={"cost": 0.1 * n}),
        "rules": lambda: policy.rules(new),
        "reprice": lambda: policy.reprice(maximize=2 * cp.Effect("revenue") - cp.Effect("cost")),
        "dose_response": lambda: policy.dose_response(new.head(n // 10)),
        **_shared(policy, folder),
    }


def operations(calls) -> None:
    """Seconds for each first call, in order; later calls reuse what earlier ones computed."""
    with tempfile.TemporaryDirectory() as folder:
        table = pd.DataFrame(
            {n: {name: timed(call)[0] for name, call in calls(n, folder).items()} for n in SIZES}
        )
    show("Seconds by rows", table.assign(growth=table[SIZES[1]] / table[SIZES[0]]))


def new_rows() -> None:
    """One policy, asked about ten times the rows."""
    market = cp.datasets.make_market("segments", SIZES[0], random_state=1000)
    policy = ctpm(market.roles, market.log, market.candidates)
    new = cp.datasets.make_market("segments", SIZES[1], random_state=1001).log

    def calls(n: int, _: str) -> dict:
        rows = new.head(n)
        return {
            "recommend": lambda: policy.recommend(rows),
            "recommend, explore": lambda: policy.recommend(rows, explore=0.1),
            "evaluate": lambda: policy.evaluate(rows),
            "curves": lambda: policy.curves(rows),
            "dose_response": lambda: policy.dose_response(rows.head(n // 10)),
        }

    operations(calls)


def _wide_table(columns: int = 10, levels: int = 0) -> tuple[cp.NESTER, pd.DataFrame]:
    rng, n = np.random.default_rng(0), 10_000
    log = pd.DataFrame(rng.normal(size=(n, columns))).add_prefix("x")
    risk = log.x0.copy()
    if levels:
        log["store"] = pd.Categorical(rng.integers(levels, size=n))
        risk += rng.normal(0, 0.5, levels)[log.store.astype(int)]
    model = cp.NESTER(treatment="t", outcome="y", covariates=list(log), progress=False)
    log["t"] = rng.logistic(size=n) < risk
    log["y"] = risk + np.abs(log.x1) + log.t * (1 + (log.x2 > 0)) + rng.normal(size=n)
    return model, log


def _long_catalogue(candidates: int) -> dict[str, float]:
    rng, n = np.random.default_rng(0), 20_000
    catalogue = pd.DataFrame(rng.normal(size=(candidates, 4))).add_prefix("trait")
    log = pd.DataFrame(rng.normal(size=(n, 6))).add_prefix("x")
    policy = cp.CTPM(
        covariates=list(log),
        treatment="t",
        candidate="offer",
        candidate_features=list(catalogue),
        dose="dose",
        maximize=cp.Effect("y") - cp.Cost(0.5),
        progress=False,
    )
    log = log.assign(t=rng.random(n) < 0.7, offer=rng.integers(candidates, size=n))
    log["dose"], match = rng.random(n), catalogue.trait0.to_numpy()[log.offer] * log.x1
    log["y"] = log.x0 + log.t * (match + 3 * log.dose * (1 - log.dose)) + rng.normal(size=n)
    with tempfile.TemporaryDirectory() as folder:
        return {
            "fit": timed(lambda: policy.fit(log, candidates=catalogue))[0],
            "recommend": timed(policy.recommend, log)[0],
            "save": timed(policy.save, Path(folder, "model.cppl"))[0],
        }


def growth() -> None:
    """Ten times the columns, the levels or the candidates."""
    seconds = {}
    for setting, small in (("columns", 20), ("levels", 200)):
        pairs = (_wide_table(**{setting: size}) for size in (small, 10 * small))
        seconds[f"NESTER fit, {small} {setting}"] = [timed(m.fit, log)[0] for m, log in pairs]
    few, many = map(_long_catalogue, (1_000, 10_000))
    seconds |= {f"CTPM {call}, 1,000 candidates": [few[call], many[call]] for call in few}
    table = pd.DataFrame(seconds, index=["seconds", "tenfold"]).T
    show("Seconds", table.assign(growth=table.tenfold / table.seconds))


def categories() -> None:
    """Thirty columns of 64 levels each, of which three confound."""
    rng, n = np.random.default_rng(0), 5_000
    codes = rng.integers(64, size=(30, n))
    risk = sum(rng.normal(0, 0.5, 64)[own] for own in codes[:3])
    log = pd.DataFrame({f"c{place}": pd.Categorical(own) for place, own in enumerate(codes)})
    model = cp.NESTER(treatment="t", outcome="y", covariates=list(log), progress=False)
    log["t"] = rng.logistic(size=n) < risk
    log["y"] = risk + log.t + rng.normal(size=n)
    print(f"{timed(model.fit, log)[0]:.1f} s, for a true effect of 1:\n{model.average_effect()}")


def devices(n: int) -> None:
    """The same calls on the CPU and on a GPU, after a small fit has paid for starting each."""
    study = cp.datasets.make_study("interactions", n, n_covariates=25, random_state=1000)
    market, seconds = cp.datasets.make_market("segments", n, random_state=1000), {}
    for device in ("cpu", "cuda"):
        model = cp.NESTER(**study.roles, device=device, progress=False).fit(study.data[:300])
        fitting, policy = timed(
            partial(ctpm, device=device), market.roles, market.log, market.candidates
        )
        seconds[device] = {
            "NESTER fit": timed(model.fit, study.data)[0],
            "effect": timed(model.effect, study.data)[0],
            "CTPM fit": fitting,
            "recommend": timed(policy.recommend, market.log)[0],
        }
        show(f"Seconds on {n:,} rows, {torch.get_num_threads()} threads", pd.DataFrame(seconds))


def _peak() -> float:
    """In GB. The figure from `getrusage` would start at that of the parent process."""
    return int(re.findall(r"VmHWM:\s+(\d+)", Path("/proc/self/status").read_text())[0]) / 1e6


def _big_log(n: int) -> pd.DataFrame:
    """Built a column at a time, so that making it does not set the peak."""
    rng, log = np.random.default_rng(0), pd.DataFrame()
    for column in range(25):
        log[f"x{column}"] = rng.normal(size=n)
    log["treated"] = rng.random(n) < 1 / (1 + np.exp(-log.x0))
    log["truth"] = 0.5 + (log.x1 > 0.5) + 0.5 * log.x2
    log["y"] = np.sin(log.x0) + log.x3 * log.x4 + log.treated * log.truth + rng.normal(size=n)
    return log


def fit_memory(estimator: str) -> None:
    log = _big_log(5_000_000)
    roles = {"treatment": "treated", "covariates": list(log.columns[:25]), "progress": False}
    if estimator == "nester":
        seconds, model = timed(cp.NESTER(**roles, outcome="y").fit, log)
        estimate = model.effect(log.head(10_000)).estimate
    else:
        seconds, model = timed(cp.CTPM(**roles, maximize=cp.Effect("y") - cp.Cost(0.8)).fit, log)
        estimate = model.recommend(log.head(10_000)).effect_y
    size, error = (
        log.memory_usage().sum() / 1e9,
        np.sqrt(np.mean((estimate - log.truth.head(10_000)) ** 2)),
    )
    print(f"{seconds:.0f} s, peak {_peak():.2f} GB, frame {size:.2f} GB, error {error:.4f}")


def recommend_memory() -> None:
    market = cp.datasets.make_market("thousand", 20_000, random_state=1000)
    fresh = ProcessPoolExecutor(1, multiprocessing.get_context("spawn"))
    with tempfile.TemporaryDirectory() as folder, fresh:
        ctpm(market.roles, market.log, market.candidates).save(path := Path(folder, "model.cppl"))
        print(fresh.submit(_recommended, path, market.covariates).result())


def _recommended(path: Path, covariates: list[str]) -> str:
    imports, rng = _peak(), np.random.default_rng(0)
    subjects = pd.DataFrame(rng.normal(size=(1_000_000, 10)), columns=covariates, copy=False)
    seconds = timed(cp.load(path).recommend, subjects)[0]
    return f"{seconds:.0f} s, peak {_peak():.2f} GB, of which {imports:.2f} GB after imports"


def startup() -> None:
    seconds = timed(subprocess.check_call, [sys.executable, "-c", "import causal_ppl"])[0]
    print(f"import: {seconds:.1f} s")


if __name__ == "__main__":
    tables = {
        "nester": lambda: operations(_nester_calls),
        "ctpm": lambda: operations(_ctpm_calls),
        "nester_memory": lambda: fit_memory("nester"),
        "ctpm_memory": lambda: fit_memory("ctpm"),
        "recommend_memory": recommend_memory,
        "new_rows": new_rows,
        "growth": growth,
        "categories": categories,
        "devices": lambda: devices(settings.rows),
        "import": startup,
    }
    settings = arguments(__doc__, tables, rows=200_000)
    for table in settings.tables:
        tables[table]()
