"""`explain`, and how far the seed moves answers: `python -m benchmarks.explanations real acic`."""

import numpy as np
import pandas as pd

import causal_ppl as cp

from . import real_tables, tasks
from .common import arguments, nester, show


def _described(model: cp.NESTER) -> dict:
    found = model.explain()
    parts = found.table.index
    return {"fidelity": found.fidelity, "parts": len(parts), "first": [*parts, ""][1]}


def real(seeds: int) -> None:
    """The same table at several seeds."""
    nhefs = cp.datasets.load_nhefs()
    tables = {name: real_tables.read(name) for name in ("pension", "welfare")}
    for name, (data, roles) in {"nhefs": (nhefs.data, nhefs.roles), **tables}.items():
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


def simulated(seeds: int) -> None:
    for name, count in (("segments", 3), ("constant", 2 * seeds)):
        studies = tasks.simulators((name,), tuple(range(1000, 1000 + count)))
        show(name, pd.DataFrame(_described(nester(task)) for task in studies))


if __name__ == "__main__":
    tables = {table.__name__: table for table in (real, acic, simulated)}
    asked = arguments(__doc__, tables, seeds=10)
    for table in asked.tables:
        tables[table](asked.seeds)
