"""NESTER on real tables with no known effects: `python -m benchmarks.real_tables r_loss`."""

import numpy as np
import pandas as pd
from sklearn.model_selection import KFold, cross_val_predict

import causal_ppl as cp

from .common import arguments, show
from .peers import BoostedClassifier, BoostedRegressor, fit_causal_forest
from .tasks import DATA

# Treatment, outcome, columns that are no covariates, and codes.
TABLES = {
    "pension": ("e401", "net_tfa", ["p401"], []),
    "welfare": ("w", "y", [], ["marital", "race"]),
    "mindsets": ("Z", "Y", ["schoolid"], ["C1", "XC"]),
}


def read(name: str) -> tuple[pd.DataFrame, dict]:
    treatment, outcome, unused, codes = TABLES[name]
    data = pd.read_csv(DATA / "real" / f"{name}.csv.gz").dropna().drop(columns=unused)
    covariates = list(data.columns.drop([treatment, outcome]))
    roles = {"treatment": treatment, "outcome": outcome, "covariates": covariates}
    return data.astype(dict.fromkeys(codes, "category")), roles


def r_loss() -> None:
    """Each third is held out in turn. The residuals are cross-fitted LightGBM's, on all rows."""
    results = {}
    for name in TABLES:
        data, roles = read(name)
        x = pd.get_dummies(data[roles["covariates"]]).to_numpy(float)
        t, y = (data[roles[role]].to_numpy(float) for role in ("treatment", "outcome"))
        folds = KFold(3, shuffle=True, random_state=0)
        y_left = y - cross_val_predict(BoostedRegressor(), x, y, cv=folds)
        chance = cross_val_predict(BoostedClassifier(), x, t, cv=folds, method="predict_proba")
        t_left = t - chance[:, 1]
        for split, (fit, test) in enumerate(KFold(3, shuffle=True, random_state=1).split(x)):
            model = cp.NESTER(**roles, progress=False).fit(data.iloc[fit])
            effects = {
                "nester": model.effect(data.iloc[test]).estimate.to_numpy(),
                "constant": t_left[fit] @ y_left[fit] / (t_left[fit] @ t_left[fit]),
                "forest": fit_causal_forest(x[fit], t[fit], y[fit]).effect(x[test]),
            }
            loss = pd.DataFrame(
                {key: (y_left[test] - t_left[test] * e) ** 2 for key, e in effects.items()}
            )
            excess = loss.nester - loss[loss[["constant", "forest"]].mean().idxmin()]
            results[name, split] = {
                **(100 * (loss.mean() / loss.constant.mean() - 1)).drop("constant"),
                "standard errors behind the better": excess.mean() / excess.sem(),
                "largest effect": np.abs(effects["nester"]).max(),
            }
    show("Held-out R-loss, in per cent above a constant's", pd.DataFrame(results).T)


def verdicts() -> None:
    data, roles = read("pension")
    results = {}
    for seed in range(10):
        model = cp.NESTER(**roles, random_state=seed, progress=False).fit(data)
        results[seed] = {
            "qini p-value": model.heterogeneity().p_value.xs("qini", level="term").item(),
            "largest effect": model.effect(data).estimate.abs().max(),
        }
    show("Pension, by random state", pd.DataFrame(results).T)


if __name__ == "__main__":
    tables = {table.__name__: table for table in (r_loss, verdicts)}
    for table in arguments(__doc__, tables).tables:
        tables[table]()
