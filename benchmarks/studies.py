"""NESTER on real experiments with a known answer: `python -m benchmarks.studies hillstrom`."""

import numpy as np
import pandas as pd

import causal_ppl as cp

from .common import arguments, show
from .tasks import DATA


def hillstrom() -> None:
    dataset = cp.datasets.load_hillstrom(path=DATA / "hillstrom" / "hillstrom.csv")
    data = dataset.data
    for outcome in ("visit", "spend"):
        model = cp.NESTER(**dataset.roles | {"outcome": outcome}, progress=False).fit(data)
        table, means = (
            model.average_effect(),
            data.groupby("segment", observed=True)[outcome].mean(),
        )
        table["mean of effect"] = [model.effect(data, arm).estimate.mean() for arm in table.index]
        table["difference in means"] = means - means[dataset.control]
        show(f"Hillstrom, {outcome} ({model.family_})", table)


def karlan_zinman() -> None:
    path = DATA / "karlan_zinman" / "kz_demandelasts_aer08.dta.gz"
    dataset = cp.datasets.load_karlan_zinman(path=path)
    data = dataset.data.query("normrate_less == 1")
    model = cp.NESTER(**dataset.roles, progress=False).fit(data)
    curve = model.average_outcome()
    show("Karlan-Zinman: share applying at each rate", curve)
    cells = data.groupby(["risk", "wave"], observed=True)[["offer4", "applied"]]
    within = data[["offer4", "applied"]] - cells.transform("mean")
    slopes = {
        "average_outcome": np.polyfit(curve.index, curve.estimate, 1, w=1 / curve.sd)[0],
        "within risk and wave": np.polyfit(within.offer4, within.applied, 1)[0],
        "crude": np.polyfit(data.offer4, data.applied, 1)[0],
    }
    show("Slope per point of interest", pd.Series(slopes))


if __name__ == "__main__":
    tables = {table.__name__: table for table in (hillstrom, karlan_zinman)}
    for table in arguments(__doc__, tables).tables:
        tables[table]()
