"""The few actions of each subject among which limits may have to choose."""

from dataclasses import dataclass, replace

import torch
from torch import Tensor

from causal_ppl.frames.log import PerRow
from causal_ppl.inference.policy.action_values import ActionSet, ActionValues
from causal_ppl.inference.policy.plans import Plan
from causal_ppl.models.policy import EXCLUDED


@dataclass(frozen=True)
class Alternatives(PerRow):
    """Actions, each at its best dose: in a table by subject, or in one list. Option 0 is none."""

    row: Tensor
    option: Tensor
    dose: Tensor  # its place among those on offer
    priority: Tensor  # as in a `Plan`, at the prices under which it was the best
    value: Tensor  # its utility with no prices; in a table, -inf where it is not open
    effects: Tensor

    @classmethod
    def best(
        cls, values: ActionValues, action_set: ActionSet, whom: Tensor, action: Tensor
    ) -> Alternatives:
        """From utilities: the best option that cannot run out, and any better ones that can."""
        utility, dose = action.max(2)
        option = values.option.expand_as(dose)
        is_open = utility > EXCLUDED / 2
        if action_set.stock is None:
            slot = utility.argmax(1, keepdim=True)
            option, dose, is_open = (part.gather(1, slot) for part in (option, dose, is_open))
        else:
            slot = torch.arange(dose.shape[1], device=dose.device).expand_as(dose)
            is_stocked = action_set.stock.to(dose.device)[option] >= 0
            free, first = utility.masked_fill(is_stocked, -torch.inf).max(1, keepdim=True)
            is_open = is_open & (utility >= free).where(is_stocked, slot == first)
        row = torch.arange(len(dose), device=dose.device)[:, None].expand_as(dose)
        place = slot * action.shape[2] + dose
        priority, effects = whom.flatten(1).gather(1, place), values.effects.flatten(2)
        effects = effects.gather(2, place.expand(len(effects), -1, -1)).movedim(0, -1)
        value = priority.masked_fill(~is_open, -torch.inf)
        return cls(row.int(), option.int(), dose.short(), priority, value, effects)

    @classmethod
    def every(cls, values: ActionValues, value: Tensor) -> Alternatives:
        """All actions, given a table of their values."""
        places = [torch.arange(size, device=value.device) for size in value.shape]
        parts = places[0][:, None, None].int(), values.option[..., None].int(), places[2].short()
        row, option, dose = (part.expand_as(value).flatten(1) for part in parts)
        value, effects = value.flatten(1), values.effects.flatten(2).movedim(0, -1)
        return cls(row, option, dose, value, value, effects)

    def only(self, kept: Tensor) -> Alternatives:
        return replace(self, value=self.value.masked_fill(~kept, -torch.inf))

    @classmethod
    def side_by_side(cls, tables: list[Alternatives], may_drop: bool) -> Alternatives:
        """One table with no repeats. Its first column is no action."""
        parts = [cls.combined([tables[0]], lambda own: torch.zeros_like(own[0][:, :1]))]
        parts[0] = replace(parts[0], row=tables[0].row[:, :1])
        parts[0].value.fill_(0.0 if may_drop else -torch.inf)
        for table in tables:
            for old in parts[1:]:
                differs = (old.option != table.option) | (old.dose != table.dose)
                table = table.only(differs | (old.value == -torch.inf))
            parts.append(table)
        return cls.combined(parts, lambda own: torch.cat(own, 1))

    def listed(self, first_row: int = 0) -> Alternatives:
        flat = self[(self.value > -torch.inf).nonzero(as_tuple=True)]
        return replace(flat, row=flat.row + first_row)

    def given(self, plan: Plan, action_set: ActionSet) -> Plan:
        """The plan with these actions, and with no treatment for other rows."""
        own = self[self.option > 0]
        rows, dose = (own.row.long(),), action_set.doses.to(plan.dose)[own.dose.long()]

        def written(old: Tensor, new: Tensor) -> Tensor:
            return old.index_put(rows, new.to(old))

        return replace(
            plan,
            treat=written(torch.zeros_like(plan.treat), own.option > 0),
            option=written(plan.option, own.option),
            dose=written(plan.dose, dose),
            priority=written(plan.priority, own.priority),
            effects=written(plan.effects, own.effects),
        )
