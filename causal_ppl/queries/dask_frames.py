"""Scoring a Dask DataFrame lazily, partition by partition."""

import sys
from collections.abc import Callable
from dataclasses import replace
from typing import Any

import pandas as pd
import torch

from causal_ppl.frames.log import Log
from causal_ppl.inference.policy.allocation import Allocator, Prices, flag_unsound
from causal_ppl.inference.policy.decision_rule import Plan

Encode = Callable[[pd.DataFrame], Log]


def is_lazy(data: Any) -> bool:
    module = sys.modules.get("dask.dataframe")
    return module is not None and isinstance(data, module.DataFrame)


def within_range(plan: Plan, subjects: Log) -> Plan:
    """The plan, with rows outside the fitted range marked as unsupported."""
    return replace(plan, familiar=plan.familiar & subjects.known.get("inside", True))


def map_rows(data: Any, score: Callable[[pd.DataFrame], pd.DataFrame]) -> Any:
    """Scoring the empty frame first raises errors about columns and arguments at once."""
    return data.map_partitions(score, meta=score(data._meta))


def allocate(
    data: Any,
    allocator: Allocator,
    encode: Encode,
    tabulate: Callable[[pd.Index, Plan, torch.Tensor], pd.DataFrame],
) -> Any:
    """One allocation over all partitions. It gathers a sample, and a few numbers per row."""
    import dask
    import dask.dataframe

    def whole(frame: pd.DataFrame) -> pd.DataFrame:
        log = encode(frame)
        plan, worth = allocator.plan(log)
        return tabulate(frame.index, within_range(plan, log), worth)

    meta = whole(data._meta)
    if not allocator.limits.binds and "subject" not in encode(data._meta).known:
        return data.map_partitions(whole, meta=meta)
    parts, shared = data.to_delayed(), dask.delayed(allocator, traverse=False)
    logs = [dask.delayed(encode)(part) for part in parts]
    samples = [dask.delayed(_sample)(shared, log, 1 / len(parts)) for log in logs]
    prices = dask.delayed(_prices)(shared, samples)
    plans = dask.delayed(_settle, nout=len(parts))(
        shared, [dask.delayed(_bracket)(shared, log, prices) for log in logs], prices
    )
    frames = [
        dask.delayed(tabulate)(part.index, plan, prices.worth)
        for part, plan in zip(parts, plans, strict=True)
    ]
    divisions = data.divisions if data.known_divisions else None
    # Dask would otherwise turn the candidates' labels, and an index of objects, into text.
    with dask.config.set({"dataframe.convert-string": False}):
        return dask.dataframe.from_delayed(frames, meta, divisions, verify_meta=False)


def _sample(allocator: Allocator, log: Log, share: float) -> tuple[Log, int]:
    return allocator.sample(log, share), len(log)


def _prices(allocator: Allocator, samples: list[tuple[Log, int]]) -> Prices:
    # Partitions differ in size, so each is thinned to the rate of the most thinly sampled.
    rate = min((len(log) / rows for log, rows in samples if rows), default=1.0)
    logs = [
        log[torch.linspace(0, len(log) - 1, round(rate * rows)).round().long()]
        for log, rows in samples
    ]
    return allocator.prices(Log.joined(logs), sum(rows for _, rows in samples))


def _bracket(
    allocator: Allocator, log: Log, prices: Prices
) -> tuple[Plan, Plan, torch.Tensor | None]:
    rich, lean = (within_range(plan, log) for plan in allocator.bracket(log, prices))
    return rich, lean, log.known.get("subject")


def _settle(
    allocator: Allocator, brackets: list[tuple[Plan, Plan, Any]], prices: Prices
) -> list[Plan]:
    rich, lean, subjects = zip(*brackets, strict=True)
    subject = None if subjects[0] is None else torch.cat(subjects)
    plan = allocator.settle(Plan.joined(list(rich)), Plan.joined(list(lean)), prices, subject)
    flag_unsound(allocator.decider, plan)
    return [plan[rows] for rows in torch.arange(len(plan)).split([len(part) for part in rich])]
