"""Who gets what under a plan, in a few groups."""

from typing import Any

import numpy as np
import pandas as pd
import torch

from causal_ppl.inference.policy.trees import nodes
from causal_ppl.inference.policy.trees.growth import ACTIONS, Grower
from causal_ppl.queries.requests import PolicyAnalysis, Request
from causal_ppl.queries.rules import Binned

ROWS, GROUPS = 5_000, 5
GROUP_COST = 0.02  # of the rows, whose action a further group must get right


def outline(
    analysis: PolicyAnalysis, data: Any, request: Request
) -> tuple[pd.DataFrame, pd.DataFrame]:
    """Of a sample under the final policy: groups that are treated alike, and the actions' mix."""

    def compute() -> tuple[pd.DataFrame, pd.DataFrame]:
        whole, policy, campaign = (
            analysis.rows(data),
            analysis.fitted.policy,
            request.campaign(analysis),
        )
        rows = whole.only(torch.arange(len(whole.log), device=analysis.device) < ROWS)
        log = campaign.logged(rows)
        subjects = policy.subjects(log)
        plan, gradient = campaign.prorated(policy, log, whole).plan(subjects)
        table = campaign.table(pd.RangeIndex(len(log)), plan, gradient)
        if len(analysis.schema.actions.labels) == 1:  # one arm is no choice
            table["candidate"] = np.nan
        table["share"] = (log.weight / log.weight.sum()).cpu().numpy()
        binned, every = Binned.of(analysis, subjects, rows.table, rows.source), np.arange(len(log))
        grower = Grower(binned.bins, binned.codes, _agreement(table), GROUP_COST)
        tree = nodes.tidied(grower.tree(GROUPS), binned.codes, every)
        groups = table.groupby(nodes.leaf_of(tree, binned.codes)).apply(_usual_action)
        groups = groups.set_axis(pd.Index(binned.rules(tree), name="who")).infer_objects()
        return _without_blanks(groups), _without_blanks(_mix(table))

    return analysis.summary(data, request.key and ("outline", *request.key), compute)


def _agreement(table: pd.DataFrame) -> np.ndarray:
    """Which kind of action each row got. Rare kinds count for more, or they would not be shown."""
    kind = pd.factorize(table["candidate"].where(table["treat"]))[0]
    if kind.max() < 1:  # with one candidate, a dose is high or low
        kind = table["dose"] > table["dose"][table["treat"]].median()
    kind = pd.factorize(np.where(table["treat"], kind, -1))[0]
    sizes = np.bincount(kind, table["share"])
    reward = (kind[:, None] == np.argsort(-sizes)[:ACTIONS]) * (
        table["share"].to_numpy() / sizes[kind] ** 0.5
    )[:, None]
    return reward / reward.sum()


def _usual_action(rows: pd.DataFrame) -> pd.Series:
    treated = rows[rows["treat"]]
    mix = treated["share"].groupby(treated["candidate"]).sum()
    return pd.Series(
        {
            "share": rows["share"].sum(),
            "treated": treated["share"].sum() / rows["share"].sum(),
            "candidate": str(mix.idxmax()) if len(mix) else np.nan,
            "dose": treated["dose"].median(),
        }
    )


def _mix(table: pd.DataFrame) -> pd.DataFrame:
    """Each candidate's share of all rows and its median dose, the commonest first."""
    treated = table[table["treat"]]
    names = (
        treated["candidate"].astype(object).map(str).where(treated["candidate"].notna(), "treated")
    )
    mix = treated.groupby(names.astype(str)).agg({"share": "sum", "dose": "median"})
    return mix.sort_values("share", ascending=False, kind="stable")


def _without_blanks(table: pd.DataFrame) -> pd.DataFrame:
    return table.drop(
        columns=[c for c in ("candidate", "dose") if c in table and table[c].isna().all()]
    )
