"""Who gets what: plans, and the subjects that they are for."""

from dataclasses import dataclass, replace

import numpy as np
import torch
from torch import Tensor

from causal_ppl.frames.log import Log, PerRow
from causal_ppl.frames.ordering import hashed, lottery, ranks


@dataclass(frozen=True)
class Plan(PerRow):
    """For each subject: whether to treat, and the action that treating would mean."""

    treat: Tensor
    option: Tensor
    dose: Tensor
    priority: Tensor  # the policy's net gain from treating; -inf where no action is supported
    effects: Tensor  # (rows, quantities) of that action
    level: Tensor  # (rows, quantities), as in `ActionValues`
    familiar: Tensor

    def __len__(self) -> int:
        return len(self.treat)

    def like(self, rows: int) -> Plan:
        """An unfilled plan of this kind, for `write`."""
        return self.combined([self], lambda own: own[0].new_empty(rows, *own[0].shape[1:]))

    def write(self, start: int, other: Plan) -> None:
        self.combined(
            [self[start : start + len(other)], other], lambda pair: pair[0].copy_(pair[1])
        )

    def where(self, keep: Tensor, other: Plan) -> Plan:
        return self.combined([self, other], lambda pair: pair[0].t().where(keep, pair[1].t()).t())

    def treating(self, treat: Tensor) -> Plan:
        return replace(self, treat=treat)

    @property
    def for_everyone(self) -> Plan:
        """Treating all for whom some action is supported."""
        return self.treating(self.priority.isfinite())

    @property
    def taken(self) -> Tensor:
        """Each row's effects under the plan."""
        return self.effects * self.treat[:, None]


@dataclass(frozen=True)
class Recipients(PerRow):
    """All that shares and budgets need to know of subjects, beside their plans."""

    weight: Tensor
    subject: Tensor | None
    profile: Tensor  # a hash of everything that a decision may read
    label: Tensor
    groups: Tensor | None

    @classmethod
    def of(cls, subjects: Log) -> Recipients:
        assert subjects.charges is not None
        profile = hashed((*subjects.profile, *subjects.charges.T), len(subjects)).view(np.int64)
        hashes = torch.from_numpy(profile).to(subjects.option)
        return cls(
            subjects.weight,
            subjects.subject,
            hashes if subjects.subject is None else hashes ^ subjects.subject,
            torch.arange(len(subjects)).to(hashes) if subjects.label is None else subjects.label,
            subjects.groups,
        )

    def tie_order(self) -> Tensor:
        """An order that breaks ties by lot, and is the same however the rows came."""
        order = lottery(self.profile.cpu().numpy(), self.label.cpu().numpy())
        return torch.from_numpy(order).to(self.profile)


@dataclass(frozen=True)
class StochasticPlan(PerRow):
    """A plan to evaluate. `treat` is the chance of getting the action."""

    treat: Tensor
    option: Tensor
    dose: Tensor

    @classmethod
    def of(cls, plan: Plan) -> StochasticPlan:
        return cls(plan.treat.double(), plan.option, plan.dose)

    @classmethod
    def constant(cls, log: Log, option: Tensor | int, dose: Tensor | float) -> StochasticPlan:
        given = log.given(option, dose)
        return cls(torch.ones_like(log.weight), given.option, given.dose)

    @classmethod
    def before_the_lot(cls, plan: Plan, subjects: Log) -> StochasticPlan:
        """Subjects that differ only in their luck at a tie share its outcome alike."""
        groups = () if subjects.groups is None else subjects.groups.T
        keys = (
            Recipients.of(subjects).profile,
            plan.option,
            plan.dose,
            plan.priority.isfinite(),
            *groups,
        )
        tie = torch.from_numpy(ranks((key.cpu() for key in keys), len(plan))).to(plan.option)
        treated, mass = (torch.bincount(tie, subjects.weight * t) for t in (plan.treat, 1))
        return cls((treated / mass)[tie], plan.option, plan.dose)

    @classmethod
    def shuffled(cls, plan: Plan, log: Log, rng: np.random.Generator) -> StochasticPlan:
        """The plan's weighted share and mix of actions, dealt out without regard to the subject."""
        assert log.eligible is not None
        mass = (log.weight * plan.treat if plan.treat.any() else log.weight).cumsum(0)
        evenly = (log.shuffle(rng) + 0.5).double() / len(log) * mass[-1]
        source, share = torch.searchsorted(mass, evenly), mean_of(plan.treat.double(), log.weight)
        treat, option = share.expand(len(log)), plan.option[source]
        if share < 1:
            is_open = log.eligible.gather(
                1, (option[:, None] - 1).clamp(max=log.eligible.shape[1] - 1)
            )
            eligible_share = mean_of(is_open[:, 0].double(), log.weight).clamp(min=1e-300)
            treat = is_open[:, 0] * (share / eligible_share).clamp(max=1)
        return cls(treat, option, plan.dose[source])


def mean_of(values: Tensor, weight: Tensor) -> Tensor:
    """The weighted mean over rows."""
    return weight.to(values) @ values / weight.sum()
