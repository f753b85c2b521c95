"""`explain`, and how far the seed moves answers: `python -m benchmarks.explanations pension`."""

from functools import partial

import numpy as np
import pandas as pd

import causal_ppl as cp

from . import real_tables, tasks
from .common import arguments, nester, show


def _described(model: cp.NESTER) -> dict:
    found = model.explain()
    parts = found.table.index
    return {"fidelity": found.fidelity, "parts": len(parts), "first": [*parts, ""][1]}


def real(name: str, seeds: int) -> None:
    """The same table at several seeds."""
    study = cp.datasets.load_nhefs()
    data, roles = (study.data, study.roles) if name == "nhefs" else real_tables.read(name)
    rows = []
    for seed in range(seeds):
        model = cp.NESTER(**roles, random_state=seed, progress=False).fit(data)
        rows.append(dict(model.average_effect().iloc[0][:2]) | _described(model))
    show(name, table := pd.DataFrame(rows))
    print(f"sd between seeds, in standard errors: {table.estimate.std() / table.sd.mean():.2f}")


def acic(_: int) -> None:
    rows = []
    for task in tasks.acic():
        model = nester(task)
        error = np.sqrt(np.mean((model.effect(task.test).estimate - task.test_effect) ** 2))
        rows.append(_described(model) | {"error": error})
    show("acic", table := pd.DataFrame(rows))
    print(f"median fidelity: {table.fidelity.median():.3f}")


def simulated(name: str, seeds: int) -> None:
    studies = tasks.simulators((name,), tuple(range(1000, 1000 + seeds)))
    show(name, pd.DataFrame(_described(nester(task)) for task in studies))


if __name__ == "__main__":
    tables = {name: partial(real, name) for name in ("pension", "welfare", "nhefs")}
    tables |= {name: partial(simulated, name) for name in ("segments", "constant")} | {"acic": acic}
    asked = arguments(__doc__, tables, seeds=10)
    for table in asked.tables:
        tables[table](asked.seeds)
