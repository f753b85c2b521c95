"""The default NESTER beside the kept results of its peers: `python -m benchmarks.effects acic`."""

import pandas as pd

from . import peers
from .common import arguments, mean_and_error, nester, score_nester, show
from .tasks import SUITES, geometric_mean

TABLES = ("ihdp", "acic", "twins", "jobs", "simulators", "doses", "ihdp_dose")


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
        (by_surface if suite in ("simulators", "doses") else by_method)(suite, results)
