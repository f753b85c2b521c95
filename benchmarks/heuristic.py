"""The neural heuristic against enumeration: `python -m benchmarks.heuristic`."""

import numpy as np
import pandas as pd

import causal_ppl as cp
from causal_ppl.frames.schema import Roles, Schema
from causal_ppl.inference.ensemble.searches import Recipe, prepare
from causal_ppl.inference.search.astar import MARGIN, search
from causal_ppl.inference.search.expansion import Tree, opening
from causal_ppl.models import Grammar
from causal_ppl.models.families import Family
from causal_ppl.models.likelihood import Likelihood

from .common import show


def compare(surface: str, recipe: Recipe) -> dict:
    """A program's fit follows from its shape, so a gap is the heuristic's doing."""
    study = cp.datasets.make_study(surface, 1000, random_state=1000)
    roles = Roles(tuple(study.covariates), (study.outcome,), study.treatment)
    log = Schema.learn(study.data, roles).encode(study.data)
    likelihood = Likelihood.of(log, log.y[:, 0], Family.of(log.y[:, 0]))
    scorer = prepare(likelihood, recipe, (), np.random.default_rng(0))
    root, results = opening(scorer), []
    for margin in (MARGIN, np.inf):
        tree = Tree(("structure", "shape"), likelihood)
        found = search(tree.roots([root]), tree.expand, 10_000, margin)
        results.append((len(found.complete), found.complete[0].value))
    (trained, score), (everything, best) = results
    return {"trained": trained, "of": everything, "gap in nats": score - best}


if __name__ == "__main__":
    recipes = {"default": Recipe(), "paper, depth 2": Recipe(Grammar("paper"), max_depth=2)}
    rows = {
        (name, surface): compare(surface, recipe)
        for name, recipe in recipes.items()
        for surface in ("smooth", "segments", "constant")
    }
    show("A* against enumeration", pd.DataFrame(rows).T)
