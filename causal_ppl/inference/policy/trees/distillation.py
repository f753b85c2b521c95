"""A small tree that keeps as much of a policy's gain as it can, within a share and budgets."""

from dataclasses import dataclass, replace

import numpy as np
import torch
from torch import Tensor
from torch.nn.functional import pad

from causal_ppl.frames.bins import Bins
from causal_ppl.frames.log import Log
from causal_ppl.inference.policy.allocation.allocator import Allocator, Prices
from causal_ppl.inference.policy.allocation.ledger import relative
from causal_ppl.inference.policy.plans import StochasticPlan
from causal_ppl.inference.policy.trees import nodes
from causal_ppl.inference.policy.trees.search import TreeSearch
from causal_ppl.runtime import chunks

MOST_ROWS, MOST_CELLS = 30_000, 6_000_000  # from which the tree is learned
SURVEYED_ROWS = 2_000
ADJUSTMENTS = 12


@dataclass(frozen=True)
class ActionTree:
    """A tree whose leaves are places in a list of actions. Option 0 is no action."""

    tree: nodes.Tree
    option: Tensor
    dose: Tensor
    gradient: Tensor  # the objective's, under the limits

    def plan(self, codes: np.ndarray) -> StochasticPlan:
        place = torch.from_numpy(nodes.actions(self.tree, codes, np.arange(codes.shape[1])))
        option = self.option[place]
        return StochasticPlan((option > 0).double(), option.clamp(min=1), self.dose[place])


def distilled(
    allocator: Allocator, subjects: Log, bins: list[Bins], codes: np.ndarray, max_leaves: int
) -> ActionTree:
    """The subjects must be in random order. Only what is known before treatment is read."""
    ledger, weight = allocator.ledger, relative(subjects.weight)
    prices = allocator.prices(allocator.sample(subjects), int(weight.count_nonzero()))
    options = _options(allocator, subjects[:SURVEYED_ROWS], prices)
    doses, skipped = allocator.action_set.doses, int(allocator.decision.value_model.treats_everyone)
    option = pad(options[1:].repeat_interleave(len(doses)), (1, 0))[skipped:]
    dose = torch.cat([doses[:1], doses.repeat(len(options) - 1)])[skipped:]

    few = slice(min(MOST_ROWS, MOST_CELLS // len(option)))
    offered = replace(allocator, action_set=allocator.action_set.only(options))
    table, level = _table(offered, subjects[few], prices)
    table = table[:, skipped:] * weight[few, None, None].float().cpu()
    search, bonus = TreeSearch(bins, codes[:, few], table.numpy(), max_leaves), ledger.bonus()
    part = float(weight[few].sum() / weight.sum())
    if len(level) < len(subjects):
        level = _levels(allocator, subjects, level)
    room = ledger.room(level, weight)
    tree, shadow = search.best(room * part, bonus)

    # Limits must hold on all the rows, so the sample's room moves by what they show.
    use, given = np.zeros((len(subjects), len(room))), np.full(len(subjects), -1)
    fitting = []
    for turn in range(ADJUSTMENTS):
        place = nodes.actions(tree, codes, np.arange(len(subjects)))
        if len(room) and len(new := np.flatnonzero(place != given)):
            use[new] = _use(allocator, subjects[new].given(option[place[new]], dose[place[new]]))
        given, excess = place, weight.cpu().numpy() @ use - room
        if (excess <= 1e-6).all():
            fitting.append(tree)
            if turn >= 2 or len(table) == len(subjects) or not len(room):
                break
        margin = part * (excess + 2.0**turn * 5e-4 * np.abs(room))
        tree = search.within(tree, search.totals(tree)[1:] - margin, shadow, bonus)
    if not fitting:
        raise ledger.refusal(np.flatnonzero(excess > 1e-6).tolist())
    return ActionTree(
        max(fitting, key=lambda own: search.totals(own)[0]), option, dose, prices.gradient
    )


def _options(allocator: Allocator, subjects: Log, prices: Prices) -> Tensor:
    """The control, then all options, or those of a long catalogue that are given most."""
    count, most = len(allocator.action_set.options), allocator.decision.value_model.shortlist
    if count - 1 <= most:
        return torch.arange(count)
    plans = allocator.plans_at(subjects, prices.nets)
    votes = sum(torch.bincount(p.option, p.treat + 0.01, count) for p in plans)[1:].cpu()  # type: ignore[index]
    return pad(1 + votes.topk(most).indices.sort().values, (1, 0))


def _table(allocator: Allocator, subjects: Log, prices: Prices) -> tuple[Tensor, Tensor]:
    """Each action's value and uses, after those of no action; and each row's `level`."""
    decision, ledger, net = allocator.decision, allocator.ledger, prices.nets[-1]
    tables, levels = [], []
    for values, utilities in allocator.valued(subjects):
        effects, is_open = values.effects.flatten(2).movedim(0, -1), values.allowed.flatten(1)
        priority = decision.priorities(*utilities(net)).flatten(1)
        value = decision.utility_under(priority, effects, net, prices.gradient)
        # An action that is not supported for a row earns nothing there.
        least = value.masked_fill(~is_open, 0.0).amin(1, keepdim=True).clamp(max=0)
        value = value.where(is_open, value.minimum(least * decision.value_model.treats_everyone))
        uses = ledger.dense_use(effects)
        value = value + uses @ uses.new_tensor(ledger.bonus())
        tables.append(pad(torch.cat([value[..., None], uses], 2), (0, 0, 1, 0)).cpu())
        levels.append(values.level)
    return torch.cat(tables), torch.cat(levels)


def _levels(allocator: Allocator, subjects: Log, some: Tensor) -> Tensor:
    """What all the rows spend in any case."""
    model, level = allocator.decision.value_model, some.new_zeros(len(subjects), some.shape[1])
    for rows in chunks(len(subjects), 4_096) if model.treats_everyone else ():
        own = model.logged_level(model.models.logging.with_features(subjects[rows]))
        level[rows, : own.shape[1]] = own
    return level


def _use(allocator: Allocator, planned: Log) -> np.ndarray:
    effects = planned.weight.new_ones(allocator.decision.goal.size, len(planned))
    if len(allocator.limits.amounts):
        effects = allocator.decision.value_model.effects_of(planned, allocator.action_set)
        allocator.ledger.floor(effects)
    return (allocator.ledger.dense_use(effects.T) * planned.treated[:, None]).cpu().numpy()
