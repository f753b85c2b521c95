"""A small decision tree from a fitted CTPM, with its value on held-out rows."""

from collections.abc import Hashable, Mapping
from dataclasses import dataclass, replace
from numbers import Integral
from typing import Any

import numpy as np
import pandas as pd
import torch

from causal_ppl.frames import limits
from causal_ppl.frames.bins import Bins, learn_bins
from causal_ppl.frames.log import Log
from causal_ppl.frames.table import Table, as_frame, as_table, present
from causal_ppl.inference.estimation.estimates import Estimate, Estimates
from causal_ppl.inference.policy.allocation.allocator import Allocator
from causal_ppl.inference.policy.plans import Recipients, mean_of
from causal_ppl.inference.policy.trees import nodes
from causal_ppl.inference.policy.trees.distillation import MOST_ROWS, ActionTree, distilled
from causal_ppl.queries.requests import Campaign, PolicyAnalysis, Request
from causal_ppl.queries.values import Trial, logged_under
from causal_ppl.reporting import conditions
from causal_ppl.reporting.decision_rules import DecisionRules

VALUED_ROWS = 100_000  # held out, at most


@dataclass(frozen=True)
class Binned:
    """Subjects in random order, with their raw columns in bins."""

    subjects: Log
    bins: list[Bins]
    codes: np.ndarray

    @classmethod
    def of(
        cls, analysis: PolicyAnalysis, subjects: Log, table: Table, places: np.ndarray
    ) -> Binned:
        """`places` are those of the subjects in the table."""
        schema = analysis.schema
        costs = [cost for cost in schema.roles.costs if isinstance(cost, str)]
        names = list(dict.fromkeys([*schema.acting_covariates.sources, *costs]))
        frame = as_frame(table, names)
        bins = learn_bins(frame.iloc[places[:MOST_ROWS]][names])
        codes = np.empty((len(bins), len(places)), dtype=np.int16)
        for column, own in enumerate(bins):
            codes[column] = own.codes(frame[own.source])[places]
        return cls(subjects, bins, codes)

    def tree(self, allocator: Allocator, max_leaves: int) -> ActionTree:
        return distilled(allocator, self.subjects, self.bins, self.codes, max_leaves)

    def rules(self, tree: nodes.Tree) -> list[str]:
        return [conditions.text(self.bins, own) for own in nodes.conditions(tree)]


def rules(
    analysis: PolicyAnalysis,
    data: Any = None,
    max_leaves: int = 8,
    *,
    share: float | None = None,
    budget: Mapping[Hashable, float] | None = None,
    propensity: Any = None,
    candidate_propensity: Any = None,
    dose_propensity: Any = None,
    prob: float = 0.95,
) -> DecisionRules:
    """A decision tree on the raw columns, which keeps as much of the policy's gain as it can.

    The tree is chosen from covariates and the policy's own predictions, so the rows' actions and
    outcomes are left to value it.

    Args:
        data: New logged rows, or subjects alone. By default the fitted rows: the tree then follows
            the policy from the training split, and is valued on the third that it did not see.
        max_leaves: The most rules. Fewer are used where more would add next to nothing.
        share: As for `recommend`, over these rows.
        budget: As for `recommend`, over these rows.
        propensity: As for `evaluate`.
        candidate_propensity: As for `evaluate`.
        dose_propensity: As for `evaluate`.
        prob: The intervals' mass.
    """
    if not isinstance(max_leaves, Integral) or int(max_leaves) < 1:
        raise ValueError(f"`max_leaves` must be a whole number from 1, not {max_leaves!r}.")
    limits.refuse_above(max_leaves, limits.MAX_LEAVES, "leaves", "Use `freeze` for a finer policy.")
    if analysis.schema.roles.subject is not None:
        raise ValueError("Rules cannot give each `subject` one pair. Fit without `subject`.")
    analysis = logged_under(analysis, data, propensity, candidate_propensity, dose_propensity)
    campaign = Request(share, budget).campaign(analysis)
    if data is not None and not present(table := as_table(data), analysis.schema.roles.outcomes):
        subjects = campaign.read(table, counted=True)[1]
        if not subjects.weight.any():
            raise ValueError("`rules` needs rows to choose among, and `data` has none.")
        order = Recipients.of(subjects).tie_order()
        binned = Binned.of(analysis, subjects[order], table, order.cpu().numpy())
        tree = binned.tree(campaign.allocator, int(max_leaves))
        note = "The data has no outcomes, so the rules were not valued."
        return _result(campaign, binned, tree, len(subjects), None, note)

    rows = analysis.rows(data)
    held, fitted = analysis.held_out(rows)[0]
    policy, asked = fitted.policy, campaign
    campaign = replace(asked, allocator=asked.prorated(policy, rows.log, rows))
    binned = Binned.of(analysis, policy.subjects(rows.log), rows.table, rows.source)
    tree = binned.tree(campaign.allocator, int(max_leaves))
    held = held.only(torch.arange(len(held.log), device=analysis.device) < VALUED_ROWS)
    trial = Trial.on(analysis, rows, held, fitted, asked)
    whose = "final policy" if fitted is analysis.fitted else "policy from the training split"
    note = f"They follow the {whose}. Gains come from {len(held.log):,} rows that chose neither."
    valued = _valued(trial, tree, binned.codes[:, rows.place[held.source]], prob)
    return _result(campaign, binned, tree, rows.offered, valued, note)


def _valued(
    trial: Trial, tree: ActionTree, codes: np.ndarray, prob: float
) -> tuple[pd.DataFrame, pd.DataFrame]:
    """Each leaf's gain, and the whole beside the full policy."""
    device, evaluator = trial.log.x.device, trial.evaluator
    plan, gains = tree.plan(codes).to(device), []
    for action, own in nodes.leaves(tree.tree, codes, np.arange(codes.shape[1])):
        rows, is_idle = torch.from_numpy(own).to(device), not tree.option[action]
        row = [0.0] * 4 if is_idle else [np.nan, np.inf, -np.inf, np.inf]
        if len(rows) and not is_idle:
            value = evaluator.only(rows).value(plan[rows])
            gain = Estimate.weighted_sum(tree.gradient.tolist(), value.effects)
            table = Estimates.of([gain if value.supported else gain.unbounded()], pd.Index([0]))
            row = table.table(prob).iloc[0].tolist()
        gains.append(row)
    whole = evaluator.table({"learned": trial.chances(trial.plan), "rules": plan})
    return pd.DataFrame(gains, columns=["estimate", "sd", "lower", "upper"]), whole.table(prob)


def _result(
    campaign: Campaign,
    binned: Binned,
    tree: ActionTree,
    count: int,
    valued: tuple[pd.DataFrame, pd.DataFrame] | None,
    note: str,
) -> DecisionRules:
    subjects, own = binned.subjects, campaign.allocator
    places, members = zip(
        *nodes.leaves(tree.tree, binned.codes, np.arange(len(subjects))), strict=True
    )
    option, dose = tree.option[list(places)], tree.dose[list(places)]
    shares = np.array(
        [float(subjects.weight[rows].sum() / subjects.weight.sum()) for rows in members]
    )
    predicted = np.zeros(len(members))
    for leaf in option.nonzero()[:, 0].tolist():
        few = subjects[members[leaf][:MOST_ROWS]].given(option[leaf], dose[leaf])
        effects = own.decision.value_model.effects_of(few, own.action_set)
        predicted[leaf] = mean_of(effects.T.double(), few.weight).cpu() @ tree.gradient
    actions = campaign.tables.actions_alone(option, dose)
    sizes = pd.DataFrame({"rows": (shares * count).round().astype(int), "share": shares})
    parts = [
        pd.DataFrame({"rule": binned.rules(tree.tree)}),
        actions,
        sizes.assign(predicted=predicted),
    ]
    table = pd.concat([*parts, *(valued or ())[:1]], axis=1)
    table.index = pd.RangeIndex(1, len(table) + 1, name="leaf")
    value, has_choice = valued and valued[1], len(own.action_set.options) > 2
    return DecisionRules(table, value, note, binned.bins, tree.tree, actions, has_choice)
