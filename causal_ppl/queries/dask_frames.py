"""Scoring a Dask DataFrame lazily, partition by partition."""

import sys
from collections.abc import Callable
from typing import Any

import pandas as pd
import torch

from causal_ppl.frames.log import Log
from causal_ppl.inference.policy.allocation import Allocator, Prices, flag_unsound
from causal_ppl.inference.policy.plans import Plan, Recipients
from causal_ppl.runtime import default_modes

Read = Callable[[pd.DataFrame], tuple[pd.Index, Log]]


def is_lazy(data: Any) -> bool:
    module = sys.modules.get("dask.dataframe")
    return module is not None and isinstance(data, module.DataFrame)


def map_rows(data: Any, score: Callable[[pd.DataFrame], pd.DataFrame]) -> Any:
    """Scoring the empty frame first raises errors about columns and arguments at once."""
    return data.map_partitions(_apply, score, meta=score(data._meta))


@default_modes()
def _apply(frame: pd.DataFrame, score: Callable[[pd.DataFrame], pd.DataFrame]) -> pd.DataFrame:
    return score(frame)


def allocate(
    data: Any,
    allocator: Allocator,
    read: Read,
    tabulate: Callable[[pd.Index, Plan, torch.Tensor], pd.DataFrame],
) -> Any:
    """One allocation over all partitions. It gathers a sample, and a few numbers per row."""
    import dask
    import dask.dataframe

    def whole(frame: pd.DataFrame) -> pd.DataFrame:
        index, subjects = read(frame)
        return tabulate(index, *allocator.plan(subjects))

    if not allocator.limits.binds and read(data._meta)[1].subject is None:
        return map_rows(data, whole)
    parts, shared = data.to_delayed(), dask.delayed(allocator, traverse=False)
    logs = [dask.delayed(read)(part)[1] for part in parts]
    samples = [dask.delayed(_sample)(shared, log, 1 / len(parts)) for log in logs]
    prices = dask.delayed(_prices)(shared, samples)
    plans = dask.delayed(_settle, nout=len(parts))(
        shared, [dask.delayed(_plans)(shared, log, prices) for log in logs], prices
    )
    frames = [
        dask.delayed(tabulate)(part.index, plan, prices.gradient)
        for part, plan in zip(parts, plans, strict=True)
    ]
    divisions = data.divisions if data.known_divisions else None
    # Dask would otherwise turn the candidates' labels, and an index of objects, into text.
    with dask.config.set({"dataframe.convert-string": False}):
        return dask.dataframe.from_delayed(frames, whole(data._meta), divisions, verify_meta=False)


def _sample(allocator: Allocator, log: Log, share: float) -> tuple[Log, int]:
    shuffled = log[Recipients.of(log).tie_order()]
    return allocator.sample(shuffled, share), int(log.weight.count_nonzero())


@default_modes()
def _prices(allocator: Allocator, samples: list[tuple[Log, int]]) -> Prices:
    # Partitions differ in size, so each is thinned to the rate of the most thinly sampled.
    rate = min((len(log) / rows for log, rows in samples if rows), default=1.0)
    sample = Log.joined([log[: round(rate * rows)] for log, rows in samples])
    sample = sample[Recipients.of(sample).tie_order()]
    return allocator.prices(sample, sum(rows for _, rows in samples))


@default_modes()
def _plans(allocator: Allocator, log: Log, prices: Prices) -> tuple[list[Plan], Recipients]:
    return allocator.plans_at(log, prices.nets), Recipients.of(log)


def _settle(
    allocator: Allocator, parts: list[tuple[list[Plan], Recipients]], prices: Prices
) -> list[Plan]:
    everyone = Recipients.joined([recipients for _, recipients in parts])
    order = everyone.tie_order()
    plans = [Plan.joined([*side])[order] for side in zip(*(own for own, _ in parts), strict=True)]
    plan = allocator.settle(plans, prices, everyone[order])[order.argsort()]
    flag_unsound(allocator.decision, plan, everyone.weight)
    return [plan[rows] for rows in torch.arange(len(plan)).split([len(own[0]) for own, _ in parts])]
