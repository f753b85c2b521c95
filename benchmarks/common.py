"""Fitting our estimators on a task, and printing tables."""

import argparse
import warnings
from copy import copy
from dataclasses import replace
from typing import Any

import numpy as np
import pandas as pd

import causal_ppl as cp

from .tasks import PROB, CurveTask, Scores, Task

PROFIT = cp.Effect("revenue") - cp.Effect("cost")


def arguments(doc: str | None, names: Any, **numbers: int) -> argparse.Namespace:
    """Which tables to make, and any counts. Warnings about the data are expected, and muted."""
    parser = argparse.ArgumentParser(description=doc)
    parser.add_argument("tables", nargs="+", choices=list(names))
    for name, default in numbers.items():
        parser.add_argument(f"--{name}", type=int, default=default)
    warnings.simplefilter("ignore", cp.CausalWarning)
    return parser.parse_args()


def nester(task: Task, **settings: Any) -> cp.NESTER:
    return cp.NESTER(**task.roles, progress=False, **settings).fit(task.train)


def ctpm(roles: dict, log: pd.DataFrame, candidates: Any = None, **settings: Any) -> cp.CTPM:
    settings = {"maximize": PROFIT, "progress": False} | roles | settings
    return cp.CTPM(**settings).fit(log, candidates=candidates)


def with_rule(policy: cp.CTPM, **changes: Any) -> cp.CTPM:
    """A fitted policy with parts of its decision rule replaced."""
    other, fitted = copy(policy), policy._fit.fitted
    own = replace(fitted.policy, decision=replace(fitted.policy.decision, **changes))
    other._fit = replace(policy._fit, fitted=replace(fitted, policy=own))
    return other


def halves(policy: cp.CTPM) -> dict[str, cp.CTPM]:
    weights = {"models alone": 1.0, "factors alone": 0.0}
    return {name: with_rule(policy, model_weight=weight) for name, weight in weights.items()}


def score_nester(task: Any, model: cp.NESTER) -> Scores:
    if not isinstance(task, CurveTask):
        return task.score(*(model.effect(rows, prob=PROB) for rows in (task.train, task.test)))
    if task.baseline is None:
        return task.score(lambda dose: model.predict(task.test, dose, prob=PROB))
    return task.score(lambda value: model.effect(task.test, value, task.baseline, prob=PROB))


def mean_and_error(values: pd.Series) -> str:
    values = values.dropna()
    return f"{values.mean():.3g} ± {values.sem():.2g}" if len(values) else ""


def rate(hits: Any) -> str:
    """A share with its Monte Carlo standard error."""
    share = np.mean(hits)
    return f"{share:.3f} ± {np.sqrt(share * (1 - share) / len(hits)):.3f}"


def show(title: str, table: Any) -> None:
    text = table.to_string(float_format="{:.3g}".format)
    print(f"\n{title}\n{text}", flush=True)
