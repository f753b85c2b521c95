"""Other libraries' estimators on the benchmark tasks.

`python -m benchmarks.peers <suite> ...` adds what is missing to peer_results/<suite>.csv.
Delete that file after changing a peer or a simulator.
"""

import argparse
import tempfile
from collections.abc import Callable
from functools import partial
from pathlib import Path
from typing import Any

import numpy as np
import pandas as pd
from scipy.special import ndtr
from sklearn.base import BaseEstimator, ClassifierMixin, RegressorMixin
from sklearn.model_selection import train_test_split

from causal_ppl.datasets._allocation import allocate

from .tasks import PROB, SUITES, CurveTask, EffectTask, JobsTask, MarketTask, Scores, Task, run_r

RESULTS = Path(__file__).parent / "peer_results"


class _Boosted(BaseEstimator):
    """LightGBM with its tree size and rounds chosen on a held-out fifth, then refitted on all.

    The peers are imported where they are used, so reading their results needs none of them.
    """

    objective: str

    def __init__(self, leaves: tuple[int, ...] = (4, 16)):
        self.leaves = leaves

    def fit(self, x: np.ndarray, y: np.ndarray) -> _Boosted:
        import lightgbm as lgb

        y = np.ravel(y)
        x_fit, x_held, y_fit, y_held = train_test_split(x, y, test_size=0.2, random_state=0)
        settings = {
            "objective": self.objective,
            "learning_rate": 0.05,
            "min_data_in_leaf": int(np.clip(len(y) // 50, 5, 20)),
            "bagging_fraction": 0.8,
            "bagging_freq": 1,
            "feature_fraction": 0.9,
            "num_threads": 1,
            "verbose": -1,
        }
        trials = []
        for leaves in self.leaves:
            trial = lgb.train(
                settings | {"num_leaves": leaves, "early_stopping_round": 50},
                lgb.Dataset(x_fit, y_fit),
                3000,
                valid_sets=[lgb.Dataset(x_held, y_held)],
            )
            trials.append((*trial.best_score["valid_0"].values(), leaves, trial.best_iteration))
        _, leaves, rounds = min(trials)
        self.booster_ = lgb.train(settings | {"num_leaves": leaves}, lgb.Dataset(x, y), rounds)
        return self

    def mean(self, x: np.ndarray) -> np.ndarray:
        return self.booster_.predict(x, num_threads=1)


class BoostedRegressor(RegressorMixin, _Boosted):
    objective = "regression"

    def predict(self, x: np.ndarray) -> np.ndarray:
        return self.mean(x)


class BoostedClassifier(ClassifierMixin, _Boosted):
    objective = "binary"
    classes_ = np.array([0, 1])

    def predict_proba(self, x: np.ndarray) -> np.ndarray:
        p = self.mean(x)
        return np.column_stack([1 - p, p])

    def predict(self, x: np.ndarray) -> np.ndarray:
        return (self.mean(x) > 0.5).astype(int)


def _is_binary(y: np.ndarray) -> bool:
    return bool(np.isin(y, (0, 1)).all())


def _arrays(task: Task) -> tuple[np.ndarray, np.ndarray, np.ndarray, np.ndarray]:
    """Training covariates, treatment and outcome, and test covariates; categories one-hot."""
    x = pd.get_dummies(pd.concat([task.train, task.test])[task.roles["covariates"]]).to_numpy(float)
    t, y = (task.train[task.roles[role]].to_numpy() for role in ("treatment", "outcome"))
    return x[: len(t)], t, y.astype(float), x[len(t) :]


def x_learner(task: EffectTask | JobsTask) -> Scores:
    """EconML's X-learner. It has no intervals short of a bootstrap."""
    from econml.metalearners import XLearner

    x, t, y, x_test = _arrays(task)
    model = XLearner(models=BoostedRegressor(), propensity_model=BoostedClassifier()).fit(y, t, X=x)
    return task.score(*(pd.DataFrame({"estimate": model.effect(rows)}) for rows in (x, x_test)))


def fit_causal_forest(x: np.ndarray, t: np.ndarray, y: np.ndarray) -> Any:
    """EconML's CausalForestDML."""
    from econml.dml import CausalForestDML

    return CausalForestDML(
        model_y=BoostedRegressor(),
        model_t=BoostedClassifier(),
        discrete_treatment=True,
        n_estimators=400,
        cv=3,
        n_jobs=1,
        random_state=0,
    ).fit(y, t, X=x)


def causal_forest(task: EffectTask | JobsTask) -> Scores:
    x, t, y, x_test = _arrays(task)
    model = fit_causal_forest(x, t, y)
    lower, upper = model.effect_interval(x_test, alpha=1 - PROB)
    return task.score(
        pd.DataFrame({"estimate": model.effect(x)}),
        pd.DataFrame({"estimate": model.effect(x_test), "lower": lower, "upper": upper}),
    )


def bcf(task: EffectTask | JobsTask) -> Scores:
    """stochtree's Bayesian causal forest with its own propensity model; probit if y is 0/1."""
    from stochtree import BCFModel, OutcomeModel

    x, t, y, x_test = _arrays(task)
    settings: dict[str, Any] = {"random_seed": 0, "num_threads": 1}
    if _is_binary(y):
        probit = OutcomeModel(outcome="binary", link="probit")
        settings |= {"outcome_model": probit, "sample_sigma2_global": False}
    model = BCFModel()
    model.sample(
        x,
        t.astype(float),
        y,
        X_test=x_test,
        Z_test=np.ones(len(x_test)),
        num_gfr=10,
        num_mcmc=500,
        general_params=settings,
    )

    def summary(mu: np.ndarray, tau: np.ndarray) -> pd.DataFrame:
        draws = ndtr(mu + tau) - ndtr(mu) if _is_binary(y) else tau
        lower, upper = np.quantile(draws, [(1 - PROB) / 2, (1 + PROB) / 2], axis=1)
        return pd.DataFrame({"estimate": draws.mean(1), "lower": lower, "upper": upper})

    return task.score(
        summary(model.mu_hat_train, model.tau_hat_train),
        summary(model.mu_hat_test, model.tau_hat_test),
    )


def _in_r(method: str, task: EffectTask | JobsTask) -> Scores:
    x, t, y, x_test = _arrays(task)
    with tempfile.TemporaryDirectory() as folder:
        np.savetxt(Path(folder, "train.csv"), np.column_stack([t, y, x]), delimiter=",")
        # Where the test rows are the fitted ones, they are not scored twice.
        np.savetxt(
            Path(folder, "test.csv"), x[:1] if task.test is task.train else x_test, delimiter=","
        )
        run_r("peers.R", method, folder, PROB)
        effects = pd.read_csv(Path(folder, "effects.csv"))
    fitted = effects[: len(x)]
    return task.score(fitted, fitted if task.test is task.train else effects[len(x) :])


def lightgbm_curve(task: CurveTask) -> Scores:
    """One outcome model, with the dose or the arm among its inputs."""
    x, t, y, x_test = _arrays(task)
    arms = np.unique(t) if "control" in task.roles else None

    def inputs(rows: np.ndarray, treatment: Any) -> np.ndarray:
        given = np.broadcast_to(treatment, len(rows))[:, None]
        return np.hstack([rows, given if arms is None else given == arms])

    model = BoostedRegressor(leaves=(4, 8, 16, 32)).fit(inputs(x, t), y)
    baseline = 0 if task.baseline is None else model.mean(inputs(x_test, task.baseline))
    return task.score(
        lambda t: pd.DataFrame({"estimate": model.mean(inputs(x_test, t)) - baseline})
    )


def lightgbm_policy(task: MarketTask) -> Scores:
    """An outcome model each for revenue and cost, maximised over candidates and 11 doses."""
    log, covariates = task.train, task.roles["covariates"]
    actions = pd.DataFrame({"treated": [1]})
    if task.candidates is not None:
        log = log.join(task.candidates, on="offer")
        actions = actions.merge(task.candidates.reset_index(), how="cross")
    if "dose" in task.roles:
        grid = np.linspace(log.dose.min(), log.dose.max(), 11)
        actions = actions.merge(pd.DataFrame({"dose": grid}), how="cross")
    columns = [name for name in actions if name != "offer"]
    x, x_test = log[covariates + columns].to_numpy(float), task.test[covariates].to_numpy()
    untreated = [0.0] + [np.nan] * (len(columns) - 1)

    def effects(outcome: str) -> np.ndarray:
        kind = BoostedClassifier if _is_binary(log[outcome]) else BoostedRegressor
        model = kind(leaves=(7, 15, 63)).fit(x, log[outcome].to_numpy())
        baseline, *means = (
            model.mean(np.hstack([x_test, np.tile(action, (len(x_test), 1))]))
            for action in [untreated, *actions[columns].to_numpy(float)]
        )
        return (np.array(means) - baseline).T

    revenue, cost = effects("revenue"), effects("cost").clip(min=0)

    def plan(budget: float | None) -> pd.DataFrame:
        chosen, _ = allocate([(revenue - cost, cost)], budget)
        rows = actions.iloc[chosen].set_axis(task.test.index)
        return rows.rename(columns={"offer": "candidate"}).assign(treat=chosen >= 0)

    return task.score(plan(None), plan(task.budget))


_TWO_ARMS = {
    "x_learner": x_learner,
    "causal_forest": causal_forest,
    "bcf": bcf,
    "grf": partial(_in_r, "causal_forest"),
    "bart": partial(_in_r, "bart"),
}
PEERS: dict[type, dict[str, Callable[[Any], Scores]]] = {
    EffectTask: _TWO_ARMS,
    JobsTask: _TWO_ARMS,
    CurveTask: {"lightgbm": lightgbm_curve},
    MarketTask: {"lightgbm": lightgbm_policy},
}


def results(suite: str) -> pd.DataFrame:
    """The kept results: a row per `name`, `repeat` and `method`, and a column per score."""
    return pd.read_csv(RESULTS / f"{suite}.csv")


def run(suite: str) -> None:
    """Run each peer on the tasks that it has no result for, saving after every fit."""
    file = RESULTS / f"{suite}.csv"
    rows = results(suite).to_dict("records") if file.exists() else []
    done = {(row["name"], row["repeat"], row["method"]) for row in rows}
    for task in SUITES[suite]():
        for method, peer in PEERS[type(task)].items():
            if (task.name, task.repeat, method) not in done:
                rows.append(
                    {"name": task.name, "repeat": task.repeat, "method": method} | peer(task)
                )
                pd.DataFrame(rows).to_csv(file, index=False, float_format="%.6g")
                print(suite, task.name, task.repeat, method, flush=True)


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("suites", nargs="+", choices=list(SUITES))
    for name in parser.parse_args().suites:
        run(name)
