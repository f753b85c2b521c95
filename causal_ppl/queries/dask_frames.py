"""Scoring a Dask DataFrame lazily, partition by partition."""

from collections.abc import Callable
from dataclasses import replace
from functools import partial
from typing import Any

import pandas as pd

from causal_ppl.frames.log import Log
from causal_ppl.inference.policy.allocation.allocator import Prices, flag_unsound
from causal_ppl.inference.policy.allocation.alternatives import Alternatives
from causal_ppl.inference.policy.plans import Plan, Recipients
from causal_ppl.queries.requests import Campaign
from causal_ppl.runtime import default_modes

Proposal = tuple[Plan, Alternatives | None, Recipients]


def map_rows(data: Any, score: Callable[[pd.DataFrame], pd.DataFrame]) -> Any:
    """Scoring the empty frame first raises errors about columns and arguments at once."""
    return data.map_partitions(_apply, score, meta=score(data._meta))


@default_modes()
def _apply(frame: pd.DataFrame, score: Callable[[pd.DataFrame], pd.DataFrame]) -> pd.DataFrame:
    return score(frame)


def map_campaign(
    data: Any, campaign: Campaign, work: Callable[[Campaign, Any], pd.DataFrame]
) -> Any:
    """For decisions that need nothing of the other partitions."""
    eligible = campaign.restrictions.eligible
    if not _is_collection(eligible):
        return map_rows(data, partial(work, campaign))
    _require_alike(data, eligible)
    meta = work(campaign.with_eligible(eligible._meta), data._meta)
    blank = campaign.with_eligible(None)
    return data.map_partitions(partial(_beside, work, blank), eligible, meta=meta)


@default_modes()
def _beside(work: Callable, campaign: Campaign, frame: pd.DataFrame, eligible: Any) -> pd.DataFrame:
    return work(campaign.with_eligible(eligible), frame)


def _is_collection(value: Any) -> bool:
    return hasattr(value, "to_delayed")


def _require_alike(data: Any, eligible: Any) -> None:
    if eligible.divisions != data.divisions:
        raise ValueError("`eligible` must have the data's partitions. Build it from that frame.")


def allocate(data: Any, campaign: Campaign) -> Any:
    """One allocation over all partitions. It gathers a sample, and each row's best actions."""
    import dask
    import dask.dataframe

    parts, eligible = data.to_delayed(), campaign.restrictions.eligible
    sides = [dask.delayed(eligible, traverse=False)] * len(parts)
    if _is_collection(eligible):
        _require_alike(data, eligible)
        sides, eligible = eligible.to_delayed(), eligible._meta
    index, nobody = campaign.with_eligible(eligible).read(data._meta)
    meta = campaign.table(index, *campaign.allocator.plan(nobody))
    shared = dask.delayed(campaign.with_eligible(None), traverse=False)
    logs = [dask.delayed(_read)(shared, *pair) for pair in zip(parts, sides, strict=True)]
    samples = [dask.delayed(_sample)(shared, log, 1 / len(parts)) for log in logs]
    prices = dask.delayed(_prices)(shared, samples)
    plans = dask.delayed(_settle, nout=len(parts))(
        shared, [dask.delayed(_proposed)(shared, log, prices) for log in logs]
    )
    frames = [
        shared.table(part.index, plan, prices.gradient)
        for part, plan in zip(parts, plans, strict=True)
    ]
    divisions = data.divisions if data.known_divisions else None
    # Dask would otherwise turn the candidates' labels, and an index of objects, into text.
    with dask.config.set({"dataframe.convert-string": False}):
        return dask.dataframe.from_delayed(frames, meta, divisions, verify_meta=False)


def _read(campaign: Campaign, frame: pd.DataFrame, eligible: Any) -> Log:
    return campaign.with_eligible(eligible).read(frame)[1]


def _sample(campaign: Campaign, log: Log, share: float) -> tuple[Log, int]:
    shuffled = log[Recipients.of(log).tie_order()]
    return campaign.allocator.sample(shuffled, share), int(log.weight.count_nonzero())


@default_modes()
def _prices(campaign: Campaign, samples: list[tuple[Log, int]]) -> Prices:
    # Partitions differ in size, so each is thinned to the rate of the most thinly sampled.
    rate = min((len(log) / rows for log, rows in samples if rows), default=1.0)
    sample = Log.joined([log[: round(rate * rows)] for log, rows in samples])
    sample, count = sample[Recipients.of(sample).tie_order()], sum(rows for _, rows in samples)
    campaign.allocator.ledger.refuse_too_many(count)
    return campaign.allocator.prices(sample, count)


@default_modes()
def _proposed(campaign: Campaign, log: Log, prices: Prices) -> Proposal:
    return *campaign.allocator.proposed(log, prices), Recipients.of(log)


def _settle(campaign: Campaign, parts: list[Proposal]) -> list[Plan]:
    plans, lists, recipients = map(list, zip(*parts, strict=True))
    everyone, sizes, listed = Recipients.joined(recipients), [*map(len, plans)], None
    campaign.restrictions.require_groups(everyone.groups)
    order = everyone.tie_order()
    place = order.argsort()
    if lists[0] is not None:
        pairs = zip(lists, place.int().split(sizes), strict=True)
        listed = Alternatives.joined([replace(own, row=new[own.row]) for own, new in pairs])
    plan = campaign.allocator.ledger.settle(Plan.joined(plans)[order], listed, everyone[order])
    flag_unsound(campaign.allocator.decision, plan, everyone.weight[order])
    return [plan[rows] for rows in place.split(sizes)]
