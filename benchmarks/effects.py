"""The default NESTER beside the kept results of its peers: `python -m benchmarks.effects acic`."""

import numpy as np
import pandas as pd

from . import peers
from .common import arguments, mean_and_error, nester, score_nester, show
from .tasks import SUITES, geometric_mean

DRAWN = ("acic_further", "acic2017", "grf")
TABLES = ("ihdp", "acic", *DRAWN, "twins", "jobs", "simulators", "doses", "ihdp_dose")


def ours(suite: str, random_state: int = 0) -> pd.DataFrame:
    rows = []
    for task in SUITES[suite]():
        model = nester(task, random_state=random_state)
        row = {"name": task.name, "repeat": task.repeat, "method": "nester"}
        row |= score_nester(task, model)
        if suite == "ihdp":
            robust = model.average_effect().estimate.iloc[0]
            row["average_effect_error"] = abs(robust - task.train_effect.mean())
        rows.append(row)
    return pd.DataFrame(rows)


def by_method(suite: str, results: pd.DataFrame) -> None:
    scores = results.drop(columns=["name", "repeat"]).groupby("method", sort=False)
    show(f"{suite}: mean ± standard error", scores.agg(mean_and_error).T)
    show(f"{suite}: median", scores.median().T)
    if suite == "acic":
        show(
            "acic: by instance", results.pivot(index="repeat", columns="method", values="pehe_out")
        )


def by_surface(suite: str, results: pd.DataFrame) -> None:
    error = "rmse" if "rmse" in results else "pehe_out"
    table = results.groupby(["name", "method"], sort=False)[error].mean().unstack()
    table["ratio"] = table.nester / table.drop(columns="nester").min(axis=1)
    own = results[results.method == "nester"].groupby("name")
    table = table.join(own[["coverage", "half_width"]].mean())
    table["width_ratio"] = table.pop("half_width") / (1.645 * table.nester)
    show(f"{suite}: error, and ours over the best peer's", table)
    print(f"geometric mean of the ratios: {geometric_mean(table.ratio):.3f}")


def by_third(suite: str, results: pd.DataFrame) -> None:
    """Every third setting, or design of grf's, was set aside during development."""
    own = results[results.method == "nester"].set_index(["name", "repeat"])
    others = results[results.method != "nester"]
    own["ratio"] = own.pehe_out / others.groupby(["name", "repeat"]).pehe_out.min()
    own["set aside"] = np.arange(len(own)) // (2 if suite == "grf" else 1) % 3 == 2
    parts = {"all": own, "used": own[~own["set aside"]], "set aside": own[own["set aside"]]}
    table = {
        name: {
            "data sets": len(part),
            "pehe": part.pehe_out.mean(),
            "ratio": geometric_mean(part.ratio),
            "worst ratio": part.ratio.max(),
            "coverage": part.coverage.mean(),
            "worst coverage": part.coverage.min(),
        }
        for name, part in parts.items()
    }
    show(f"{suite}: ours, and its error over the best peer's", pd.DataFrame(table).T)
    show(f"{suite}: peers", others.groupby("method")[["pehe_out", "coverage"]].mean())


def acic_seeds() -> None:
    """How far the ACIC figures move with the search's own randomness."""
    runs = pd.concat({seed: ours("acic", seed) for seed in range(5)}, names=["random_state"])
    show("acic: by instance", runs.set_index("repeat", append=True).pehe_out.droplevel(1).unstack())
    show("acic: means", runs.groupby("random_state")[["pehe_out", "coverage"]].mean())


if __name__ == "__main__":
    for suite in arguments(__doc__, (*TABLES, "acic_seeds")).tables:
        if suite == "acic_seeds":
            acic_seeds()
            continue
        results = pd.concat([ours(suite), peers.results(suite)])
        tables = dict.fromkeys(DRAWN, by_third) | dict.fromkeys(("simulators", "doses"), by_surface)
        tables.get(suite, by_method)(suite, results)
