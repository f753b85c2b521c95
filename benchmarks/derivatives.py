"""Hand-written Jacobians against autograd's: `python -m benchmarks.derivatives`."""

from timeit import repeat
from unittest import mock

import pandas as pd
import torch

from causal_ppl.inference.fitting import node_jacobians
from causal_ppl.inference.fitting.jacobians import jacobian
from causal_ppl.models import Affine, Exp, Inputs, Kernel, Match, Program, Subset
from causal_ppl.models.primitive import Positions

from .common import show

ROWS = 5_000


def milliseconds(program: Program) -> float:
    inputs, flat = Inputs(torch.randn(ROWS, 20), torch.randn(ROWS, 8)), torch.randn(program.size)
    return 100 * min(repeat(lambda: jacobian(program, flat, inputs), number=10, repeat=5))


if __name__ == "__main__":
    pairs = Positions((*range(20), *range(-3, -9, -1)))
    times = {}
    leaves = Subset(columns=range(20)), Kernel(columns=range(6)), Match(columns=pairs)
    for node in (*leaves, Exp(Affine(columns=range(20)))):
        by_hand = milliseconds(Program(node))
        with mock.patch.dict(node_jacobians._BY_HAND, clear=True):
            times[type(node).__name__] = {
                "by hand": by_hand,
                "autograd": milliseconds(Program(node)),
            }
    show(f"Milliseconds for {ROWS:,} rows", pd.DataFrame(times).T)
