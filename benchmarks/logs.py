"""CTPM on classification tables turned into logs: `python -m benchmarks.logs letter`.

Each row was offered one label, and shows only whether that was right.
"""

import numpy as np
import pandas as pd
import pooch
from scipy.special import softmax
from sklearn.datasets import load_digits
from sklearn.linear_model import LogisticRegression
from sklearn.pipeline import make_pipeline
from sklearn.preprocessing import FunctionTransformer, StandardScaler

import causal_ppl as cp

from .common import arguments, ctpm, halves, show
from .peers import BoostedClassifier
from .tasks import DATA, SEEDS, run_r

TRAINING_SHARE, EXPLORE, PILOT_ROWS = 0.72, 0.3, 60


def letter() -> tuple[pd.DataFrame, int]:
    return pd.read_csv(DATA / "real" / "letter_log.csv.gz"), 14_000


def _logged(x: pd.DataFrame, label: pd.Series) -> tuple[pd.DataFrame, int]:
    """Offers come from a weak classifier, which saw a few rows that are then left out."""
    rng = np.random.default_rng(SEEDS[0])
    table = x.assign(label=label.astype(str)).iloc[rng.permutation(len(x))]
    few, table = table[:PILOT_ROWS], table[PILOT_ROWS:]
    weaken = FunctionTransformer(lambda columns: columns / 10)
    pilot = make_pipeline(StandardScaler(), weaken, LogisticRegression()).fit(few[[*x]], few.label)
    p = softmax(pilot.decision_function(table[[*x]]), axis=1)
    p = (1 - EXPLORE) * p + EXPLORE / p.shape[1]
    drawn = (p.cumsum(1)[:, :-1] < rng.random((len(p), 1))).sum(1)
    table = table.assign(offer=pilot.classes_[drawn], p=p[np.arange(len(p)), drawn])
    return table.assign(reward=(table.offer == table.label) * 1), int(TRAINING_SHARE * len(table))


def satellite() -> tuple[pd.DataFrame, int]:
    file = pooch.os_cache("causal_ppl") / "satellite.csv"
    if not file.exists():
        file.parent.mkdir(parents=True, exist_ok=True)
        run_r("satellite.R", file)
    x = pd.read_csv(file)
    return _logged(x.drop(columns="classes"), x.classes)


def digits() -> tuple[pd.DataFrame, int]:
    return _logged(*load_digits(return_X_y=True, as_frame=True))


def right_choices(table: pd.DataFrame, rows: int) -> dict[str, float]:
    covariates = [name for name in table if name not in ("label", "offer", "p", "reward")]
    train, test = table[:rows], table[rows:]
    roles = {"covariates": covariates, "candidate": "offer", "candidate_propensity": "p"}
    roles["maximize"] = cp.Effect("reward")
    default = ctpm(roles, train)
    policies = {"ctpm": default, **halves(default), "ipw": ctpm(roles, train, estimator="ipw")}
    chosen = {name: policy.recommend(test).candidate for name, policy in policies.items()}
    chances = {
        offer: BoostedClassifier()
        .fit(own[covariates].values, own.reward)
        .mean(test[covariates].values)
        for offer, own in train.groupby("offer")
    }
    chosen["lightgbm"] = pd.DataFrame(chances, index=test.index).idxmax(axis=1)
    found = {name: (choice == test.label).mean() for name, choice in chosen.items()}
    return found | {"model_weight": default.model_weight_, "test rows": len(test)}


if __name__ == "__main__":
    tables = {table.__name__: table for table in (letter, satellite, digits)}
    for name in arguments(__doc__, tables).tables:
        show(name, pd.DataFrame([right_choices(*tables[name]())]))
