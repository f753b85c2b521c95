"""The NESTER paper's Tables 3 and 9, and its ablations: `python -m benchmarks.paper tables`."""

from itertools import islice

import pandas as pd

from causal_ppl.models import Grammar

from .common import arguments, mean_and_error, nester, score_nester, show
from .tasks import SUITES

VARIANTS = {
    "default": {},
    "paper's grammar": {"grammar": "paper"},
    **{name: {"program": name} for name in ("tarnet", "cfr", "dragonnet")},
}
ABLATIONS = {
    **{
        f"default without {part}": {"grammar": Grammar(without=(part,))}
        for part in ("terms", "exp", "subset")
    },
    **{f"default, depth {depth}": {"max_depth": depth} for depth in (1, 2, 5)},
    **{
        f"paper without {part}": {"grammar": Grammar("paper", without=(part,))}
        for part in ("if", "subset", "transform")
    },
    **{f"paper, depth {depth}": {"grammar": "paper", "max_depth": depth} for depth in (1, 2, 5)},
}
COLUMNS = ["pehe_in", "pehe_out", "ate_error_in", "ate_error_out", "att_error_in", "att_error_out"]


def compare(suite: str, count: int, variants: dict) -> None:
    rows = [
        {"variant": name, **score_nester(task, nester(task, **settings))}
        for task in islice(SUITES[suite](), count)
        for name, settings in variants.items()
    ]
    table = pd.DataFrame(rows).groupby("variant", sort=False).agg(mean_and_error)
    show(f"{suite}, first {count}", table.filter(COLUMNS))


if __name__ == "__main__":
    asked = arguments(__doc__, ("tables", "ablations"), ihdp=10, jobs=2, twins=1, ablated=3)
    if "tables" in asked.tables:
        for suite in ("ihdp", "jobs", "twins"):
            compare(suite, getattr(asked, suite), VARIANTS)
    if "ablations" in asked.tables:
        compare("ihdp", asked.ablated, ABLATIONS)
