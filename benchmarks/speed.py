"""Time beside the peers, on the same cores: `python -m benchmarks.speed acic`. Run it alone.

Each side fits and then scores new rows, with intervals where it has them. NESTER and grf
also give an average effect and a test of heterogeneity. The peers here use plain,
untuned LightGBM, which is faster than the tuned one of the accuracy tables.
"""

import os
import subprocess
import tempfile
import time
from collections.abc import Callable
from itertools import product
from pathlib import Path
from typing import Any

import numpy as np
import pandas as pd

from causal_ppl import datasets

from . import tasks
from .common import arguments, ctpm, nester, show
from .peers import _arrays

CORES = os.cpu_count()


def timed(work: Callable[..., Any], *args: Any) -> tuple[float, Any]:
    start = time.perf_counter()
    result = work(*args)
    return time.perf_counter() - start, result


def ours(task: tasks.Task, **settings: Any) -> np.ndarray:
    model = nester(task, **settings)
    model.average_effect(), model.heterogeneity()
    return model.effect(task.test).estimate.to_numpy()


def ours_in_processes(task: tasks.Task) -> np.ndarray:
    return ours(task, n_jobs=CORES)


def grf(task: tasks.Task) -> tuple[float, np.ndarray]:
    """Timed inside R, so that starting it and reading files do not count."""
    x, t, y, new = _arrays(task)
    with tempfile.TemporaryDirectory() as folder:
        np.savetxt(Path(folder, "train.csv"), np.column_stack([t, y, x]), delimiter=",")
        np.savetxt(Path(folder, "test.csv"), new, delimiter=",")
        script = Path(__file__).parent / "r" / "speed.R"
        printed = subprocess.check_output(["Rscript", script, folder, str(CORES)], text=True)
    seconds, *effects = map(float, printed.split())
    return seconds, np.array(effects)


def causal_forest(task: tasks.Task) -> np.ndarray:
    from econml.dml import CausalForestDML
    from lightgbm import LGBMClassifier, LGBMRegressor

    x, t, y, new = _arrays(task)
    forest = CausalForestDML(
        model_y=LGBMRegressor(verbose=-1),
        model_t=LGBMClassifier(verbose=-1),
        discrete_treatment=True,
        n_estimators=400,
        n_jobs=CORES,
        random_state=0,
    ).fit(y, t, X=x)
    return forest.effect_inference(new).point_estimate


def race(title: str, cases: list, peers: list[Callable]) -> None:
    # A first small run on each side pays for imports.
    warm_up = next(tasks.simulators(("few_rows",), (0,)))
    methods, rows = (ours, *peers), []
    for method in methods:
        method(warm_up)
    # The sides take turns, so that a slow spell of the machine falls on both.
    for task, method in product(cases, methods):
        seconds, estimate = grf(task) if method is grf else timed(method, task)
        error = tasks.rmse(estimate, task.test_effect)
        rows.append({"method": method.__name__, "seconds": seconds, "root PEHE": error})
    table = pd.DataFrame(rows).groupby("method", sort=False).mean()
    show(title, table.assign(over_ours=table.seconds / table.seconds["ours"]))


def acic() -> None:
    race("ACIC, all 10", list(tasks.acic()), [ours_in_processes, causal_forest, grf])


def large() -> None:
    train, test = (
        datasets.make_study("smooth", n, n_covariates=25, random_state=seed)
        for n, seed in ((200_000, 1000), (10_000, 1001))
    )
    task = tasks.EffectTask("", 0, train.data, test.data, train.roles, train.effect, test.effect)
    race("200,000 x 25", [task], [causal_forest])


def policy() -> None:
    import lightgbm as lgb

    market, new = (datasets.make_market("smooth", 100_000, random_state=s) for s in (1000, 1001))
    covariates = market.covariates

    def with_ctpm() -> pd.DataFrame:
        return ctpm(market.roles, market.log, market.candidates).recommend(new.log)

    def with_lightgbm() -> pd.DataFrame:
        doses = pd.DataFrame({"dose": np.linspace(0, 1, 11), "treated": 1})
        grid = market.candidates.reset_index().merge(doses, how="cross")
        columns = [name for name in grid if name != "offer"]
        log = market.log.join(market.candidates, on="offer")
        x, subjects, gain = (
            log[covariates + columns].to_numpy(float),
            new.log[covariates].to_numpy(),
            0,
        )
        actions = [[np.nan] * (len(columns) - 1) + [0], *grid[columns].to_numpy(float)]
        for outcome, sign in (("revenue", 1), ("cost", -1)):
            y, settings = log[outcome].to_numpy(), {"verbose": -1, "early_stopping_round": 20}
            parts = lgb.Dataset(x[20_000:], y[20_000:]), lgb.Dataset(x[:20_000], y[:20_000])
            model = lgb.train(settings, parts[0], 2000, valid_sets=[parts[1]])
            means = np.stack(
                [
                    model.predict(np.hstack([subjects, np.tile(a, (len(subjects), 1))]))
                    for a in actions
                ]
            )
            gain = gain + sign * (means[1:] - means[0])
        plan = grid.iloc[gain.argmax(0)].rename(columns={"offer": "candidate"})
        return plan.assign(treat=gain.max(0) > 0)

    rows = {}
    for method in (with_ctpm, with_lightgbm):
        seconds, plan = timed(method)
        revenue, cost = market.effects(new.log, plan).mean()
        rows[method.__name__] = {"seconds": seconds, "value": revenue - cost}
    show("Fit on 100,000 rows, then recommend for 100,000 among 20 offers", pd.DataFrame(rows).T)


if __name__ == "__main__":
    tables = {table.__name__: table for table in (acic, large, policy)}
    for table in arguments(__doc__, tables).tables:
        tables[table]()
