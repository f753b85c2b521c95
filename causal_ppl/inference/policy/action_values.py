"""What each action open to each subject is expected to do."""

from collections.abc import Iterator
from dataclasses import dataclass, replace

import torch
from torch import Tensor

from causal_ppl.frames.log import Inputs, Log, Shortlists, action_columns
from causal_ppl.inference.assignment.propensities import NEVER
from causal_ppl.inference.estimation.learner import Models
from causal_ppl.runtime import chunks

# A subject chooses among every action if there are few, and otherwise among the best options.
FEW_ACTIONS, SHORTLIST = 480, 24
BASELINE_ACTIONS = 1_024  # of the logged policy, over which its outcome is averaged
# Contenders are the best few options of this many subjects. They serve only if they hold the best
# of nearly all other subjects too.
SURVEYED_ROWS, BEST_FEW, MOST_MISSED = 5_000, 3, 0.01


@dataclass(frozen=True)
class ActionSet:
    """The options and doses to choose among. Row 0 of each table is the control."""

    options: Tensor
    logged: Tensor  # the logged option that each one is, or that it most resembles
    is_new: Tensor
    familiar: Tensor
    charges: Tensor  # (options, costs)
    doses: Tensor
    stock: Tensor | None = None  # each option's place among those with a capacity, or -1
    contenders: Tensor | None = None  # of a long catalogue: all that are worth trying, unpriced

    @classmethod
    def of(
        cls,
        options: Tensor,
        same: Tensor,
        logged: Tensor,
        shares: Tensor,
        charges: Tensor,
        doses: Tensor,
    ) -> ActionSet:
        """Judge options against the logged ones. `same` is each one's logged number, or -1."""
        seen = 1 + (shares > NEVER).nonzero()[:, 0].cpu()
        is_new = ~torch.isin(same, seen) & (same != 0)
        nearest = same.index_put(
            (is_new,), seen[torch.cdist(options[is_new], logged[seen]).argmin(1)]
        )
        low, high = logged[seen].aminmax(dim=0)
        slack = 0.1 * (high - low)
        inside = ((options >= low - slack) & (options <= high + slack)).all(1)
        # An id alone, with no features, says nothing about a candidate that was never logged.
        described = (options[:, 2:] != 0).any(1)
        return cls(
            options,
            nearest,
            is_new,
            ~is_new | (inside & described),
            charges,
            doses,
        )

    def only(self, options: Tensor) -> ActionSet:
        parts = self.options, self.logged, self.is_new, self.familiar, self.charges
        return ActionSet(*(part[options] for part in parts), self.doses)  # type: ignore[call-arg]


@dataclass(frozen=True)
class ActionValues:
    """For each subject, a table of options by doses."""

    subjects: Log
    option: Tensor  # (rows or 1, options)
    effects: Tensor  # (quantities, rows, options, doses): effects, charges and a one for the share
    level: Tensor  # (rows, quantities): what a budget counts beyond the effects
    allowed: Tensor
    familiar: Tensor  # (rows,): whether any action is supported, and outcomes are mostly seen

    def __getitem__(self, rows: Tensor) -> ActionValues:
        option = self.option if len(self.option) == 1 else self.option[rows]
        return ActionValues(
            self.subjects[rows],
            option,
            self.effects[:, rows],
            self.level[rows],
            self.allowed[rows],
            self.familiar[rows],
        )


@dataclass(frozen=True)
class ActionValueModel:
    """Values actions by fitted models, against the control, a dose, or the log itself."""

    models: Models
    control_dose: float | None = None
    shortlist: int = SHORTLIST
    finalists: int | None = None  # at any one price, if fewer than the whole shortlist will do

    def actions(self, action_set: ActionSet) -> int:
        """How many actions a subject is offered."""
        return min(len(action_set.options) - 1, self._listed(action_set)) * len(action_set.doses)

    def _listed(self, action_set: ActionSet) -> int:
        """Options that may run out are all kept, beside the shortlist of the others."""
        stock = action_set.stock
        return self.shortlist + (0 if stock is None else int((stock >= 0).sum()))

    def _each(self, directions: Tensor) -> int:
        """How many options each direction adds to a shortlist."""
        return min(self.shortlist // len(directions), self.finalists or self.shortlist)

    @property
    def baseline(self) -> tuple[int, float] | None:
        """The option and dose that effects are against, unless that is the logged policy."""
        if self.control_dose is not None:
            return 1, self.control_dose
        return None if self.treats_everyone else (0, 0.0)

    @property
    def treats_everyone(self) -> bool:
        return not self.models.logging.has_control and self.control_dose is None

    def value_chunks(
        self, subjects: Log, action_set: ActionSet, directions: Tensor
    ) -> Iterator[ActionValues]:
        """In chunks of rows. A long catalogue is cut to the best options in each direction."""
        option = self._tried(subjects, action_set, directions)
        kept, doses = option.shape[1], self.models.logging.doses
        if kept > self._listed(action_set):
            kept = (
                self._listed(action_set) - self.shortlist + len(directions) * self._each(directions)
            )
        bins = max(len(action_set.doses), len(doses.values) if doses else 1)  # support reads all
        actions = max(kept * bins, 2 * option.shape[1], len(action_set.options) // 4)
        for rows in chunks(len(subjects), 64 + 4 * actions):
            featured = self.models.logging.with_features(subjects[rows])
            yield self._action_values(featured, action_set, directions, option)

    def _tried(self, subjects: Log, action_set: ActionSet, directions: Tensor) -> Tensor:
        """Shape (1, options). A price, stock or ban on the contenders may let any option win."""
        is_banned = subjects.eligible is not None and subjects.eligible.shape[1] > 1
        is_free = len(directions) == 1 and action_set.stock is None and not is_banned
        option = action_set.contenders if is_free else None
        option = torch.arange(1, len(action_set.options)) if option is None else option
        return option[None].to(subjects.option)

    def with_contenders(self, subjects: Log, action_set: ActionSet, gradient: Tensor) -> ActionSet:
        """For subjects in random order. Most of a long catalogue is nobody's best."""
        count = len(action_set.options) - 1
        if self.finalists is None or count <= 2 * self.shortlist or len(subjects) < SURVEYED_ROWS:
            return action_set
        option, tops = self._tried(subjects, action_set, gradient[None]), []
        for rows in chunks(SURVEYED_ROWS, 8 * count):
            part = self.models.logging.with_features(subjects[rows])
            top = self._rough_gains(part, action_set, gradient[None], option)[0].topk(BEST_FEW)
            tops.append(top.indices[top.values[:, 0].isfinite()].cpu() + 1)
        best = torch.cat(tops)
        missed = ~torch.isin(best[::2, 0], best[1::2])
        if not missed.double().mean() <= MOST_MISSED:
            return action_set
        # Others fill up a short list, so that every subject still has a whole shortlist.
        votes = torch.bincount(best.flatten(), minlength=count + 1)[1:]
        kept = votes.topk(max(int(votes.count_nonzero()), self.shortlist + 1)).indices
        return replace(action_set, contenders=kept.sort().values + 1)

    def action_values(
        self, subjects: Log, action_set: ActionSet, directions: Tensor
    ) -> ActionValues:
        parts = list(self.value_chunks(subjects, action_set, directions))
        option = torch.cat([part.option.expand(len(part.level), -1) for part in parts])
        return ActionValues(
            subjects,
            option[:1] if len(action_set.options) <= self._listed(action_set) + 1 else option,
            torch.cat([part.effects for part in parts], 1),
            torch.cat([part.level for part in parts]),
            torch.cat([part.allowed for part in parts]),
            torch.cat([part.familiar for part in parts]),
        )

    def survey(
        self, subjects: Log, action_set: ActionSet, options: Tensor
    ) -> Iterator[ActionValues]:
        """Values that between them list these options, for all rows alike."""
        subjects = self.models.logging.with_features(subjects)
        for part in chunks(len(options), 4 * len(subjects) * len(action_set.doses)):
            yield self._action_values(
                subjects, action_set, None, options[None, part].to(subjects.option)
            )

    def _means(self, x: Tensor, options: Tensor, option: Tensor, doses: Tensor) -> Tensor:
        """Shape (outcomes, rows, options, doses), less each outcome's centre to keep its digits."""
        x, options, doses = x[:, None, None], options.to(x), doses.to(x)
        if doses.dim() == 1 and len(option) > 1 and option.numel() > len(options):
            used, place = option.unique(return_inverse=True)
            inputs: Inputs = Shortlists.of(x, action_columns(options, used[:, None], doses), place)
        else:
            inputs = Inputs(x, action_columns(options, option[..., None], doses))
        return torch.stack([mixture.mean(inputs, centred=True) for mixture in self.models.outcomes])

    def _baseline(self, subjects: Log, x: Tensor) -> Tensor:
        """Shape (outcomes, rows, 1, 1)."""
        logging, first = self.models.logging, subjects.option.new_zeros(1, 1)
        if not self.treats_everyone:
            dose = x.new_tensor([self.control_dose or 0.0])
            return self._means(x, subjects.options, first + (not logging.has_control), dose)
        doses = logging.doses.points if logging.doses else x.new_zeros(1)
        option, stands_for = _representatives(logging.option.shares, BASELINE_ACTIONS // len(doses))
        option = 1 + option[None].to(subjects.option)
        columns = logging.columns(subjects)
        chance = logging.option.probabilities(columns)[:, option[0] - 1, None]
        chance = chance * stands_for.to(chance)[:, None]
        if logging.doses:
            chance = chance * logging.bins(columns[:, None], subjects.options[option])
        means = self._means(x, subjects.options, option, doses) * chance
        return means.sum((2, 3), keepdim=True) / chance.sum((1, 2), keepdim=True)

    def _uncentred(self, baseline: Tensor) -> Tensor:
        level = baseline.flatten(1).T.double()
        return level + level.new_tensor([mixture.centre for mixture in self.models.outcomes])

    def effects_of(self, planned: Log, action_set: ActionSet) -> Tensor:
        """Of each row's own option and dose; shape (quantities, rows)."""

        def of_chunk(part: Log) -> Tensor:
            part = self.models.logging.with_features(part)
            x, option, dose = part.inputs(torch.float32).x, part.option[:, None], part.dose
            baseline = self._baseline(part, x)
            return self._effects(part, x, action_set, option, dose[:, None, None], baseline)

        width = 256 + 4 * BASELINE_ACTIONS * self.treats_everyone
        return torch.cat([of_chunk(planned[r]) for r in chunks(len(planned), width)], 1)[..., 0, 0]

    def logged_level(self, subjects: Log) -> Tensor:
        """Each subject's expected outcomes under the baseline; shape (rows, outcomes)."""
        return self._uncentred(self._baseline(subjects, subjects.inputs(torch.float32).x))

    def _effects(
        self,
        subjects: Log,
        x: Tensor,
        action_set: ActionSet,
        option: Tensor,
        doses: Tensor,
        baseline: Tensor | float,
    ) -> Tensor:
        assert subjects.charges is not None
        effects = self._means(x, action_set.options, option, doses) - baseline
        charges = (action_set.charges.to(x)[option] + subjects.charges.to(x)[:, None]).movedim(
            -1, 0
        )
        rest = torch.cat([charges, charges.new_ones(1, *charges.shape[1:])])[..., None]
        return torch.cat([effects, rest.expand(-1, *effects.shape[1:])])

    def _allowed(self, subjects: Log, action_set: ActionSet, option: Tensor) -> Tensor:
        """Which of these options each row may get, at some dose."""
        logging, logged = self.models.logging, action_set.logged.to(option)[option[0]]
        allowed = logging.option_support(subjects, logged - 1)
        allowed = allowed & action_set.familiar.to(option.device)[option]
        if logging.has_control:
            allowed = allowed & torch.stack(logging.arm_support(subjects)).all(0)[:, None]
        if (eligible := subjects.eligible) is None:
            return allowed
        return allowed & eligible.expand(-1, len(action_set.options) - 1)[:, option[0] - 1]

    def _rough_gains(
        self, subjects: Log, action_set: ActionSet, directions: Tensor, option: Tensor
    ) -> Tensor:
        """At the best of two doses, by each outcome's leading fit: (directions, rows, options)."""
        leading = [replace(m, fits=m.fits[:1], weights=(1.0,)) for m in self.models.outcomes]
        rough = replace(self, models=replace(self.models, outcomes=tuple(leading)))
        x = subjects.inputs(torch.float32).x
        few = action_set.doses[sorted({len(action_set.doses) // 4, 3 * len(action_set.doses) // 4})]
        gains = [
            torch.tensordot(
                directions.to(x), rough._effects(subjects, x, action_set, option, dose, 0.0), 1
            )
            for dose in few.split(1)
        ]
        allowed = self._allowed(subjects, action_set, option)
        return torch.maximum(gains[0], gains[-1])[..., 0].masked_fill_(~allowed, -torch.inf)

    def _shortlist(
        self, subjects: Log, action_set: ActionSet, directions: Tensor, option: Tensor
    ) -> tuple[Tensor, Tensor]:
        """Each row's best options, and which of them it may get."""
        gain = self._rough_gains(subjects, action_set, directions, option)
        allowed = gain[0] > -torch.inf
        stocked = option[0, :0]
        if action_set.stock is not None:
            stocked = (action_set.stock[1:] >= 0).nonzero()[:, 0].to(option)
            gain[..., stocked] = -torch.inf
        best = gain.topk(self._each(directions)).indices.movedim(0, 1).flatten(1)
        best = torch.cat([best, stocked.expand(len(best), -1)], 1).sort().values
        repeated = torch.cat([torch.zeros_like(allowed[:, :1]), best[:, 1:] == best[:, :-1]], 1)
        return option[0][best], allowed.gather(1, best) & ~repeated

    def _action_values(
        self,
        subjects: Log,
        action_set: ActionSet,
        directions: Tensor | None,
        option: Tensor,
    ) -> ActionValues:
        logging, x = self.models.logging, subjects.inputs(torch.float32).x
        baseline = self._baseline(subjects, x)
        logged = action_set.logged.to(x.device)
        if directions is not None and option.shape[1] > self._listed(action_set):
            option, allowed = self._shortlist(subjects, action_set, directions, option)
        else:
            allowed = self._allowed(subjects, action_set, option)
        allowed = allowed[..., None]
        if logging.doses:
            columns = action_set.options.to(x)[option]
            allowed = allowed & logging.dose_support(
                subjects, logged[option], columns, action_set.doses.to(x.device)[None]
            )
        if self.control_dose is not None:
            control = action_set.doses.new_tensor([self.control_dose]).to(x.device)
            comparable = logging.dose_support(
                subjects, option, action_set.options.to(x)[option], control[None]
            )
            allowed = allowed & comparable & ((action_set.doses.to(control) - control).abs() > 1e-9)
        effects = self._effects(subjects, x, action_set, option, action_set.doses, baseline)
        level = x.new_zeros(len(x), len(effects), dtype=torch.float64)
        familiar = allowed.flatten(1).any(1)
        if self.treats_everyone:
            level[:, : len(baseline)] = self._uncentred(baseline)
            # Everyone must get something, even a subject unlike any in the log.
            is_open = ~familiar[:, None]
            if subjects.eligible is not None:
                eligible = subjects.eligible.expand(-1, len(action_set.options) - 1)
                is_open = is_open & eligible.gather(1, option.expand(len(x), -1) - 1)
            allowed = allowed | is_open[..., None]
        if any(mixture.loss for mixture in self.models.outcomes):
            usual = action_set.doses[len(action_set.doses) // 2]
            for action in filter(None, [(logged[option[:, 0]], usual), self.baseline]):
                familiar = familiar & self.models.is_followed(subjects.given(*action))
        return ActionValues(
            subjects, option, effects, level, allowed.expand_as(effects[0]), familiar
        )


def _representatives(shares: Tensor, most: int) -> tuple[Tensor, Tensor]:
    """All options, or a systematic sample of them by share, and how many each stands for."""
    if len(shares) <= most:
        return torch.arange(len(shares)), torch.ones(len(shares))
    shares = shares.cpu() / shares.sum().cpu()
    drawn = torch.searchsorted(shares.cumsum(0), (torch.arange(most).to(shares) + 0.5) / most)
    option, times = drawn.unique(return_counts=True)
    return option, times / (most * shares[option])
