"""What each action open to each subject is expected to do."""

from collections.abc import Iterator
from dataclasses import dataclass, replace

import torch
from torch import Tensor

from causal_ppl.frames.log import Inputs, Log, action_columns
from causal_ppl.inference.estimation.nuisance import Models
from causal_ppl.runtime import chunks

SHORTLIST = 24
REFERENCE_ACTIONS = 256


@dataclass(frozen=True)
class Offer:
    """The options and doses to choose among. Row 0 of each table is the control."""

    options: Tensor
    logged: Tensor  # the logged option that each one is, or that it most resembles
    is_new: Tensor
    familiar: Tensor
    charges: Tensor  # (options, costs)
    doses: Tensor

    @property
    def actions(self) -> int:
        """How many actions a subject's menu holds."""
        return min(len(self.options) - 1, SHORTLIST) * len(self.doses)

    @classmethod
    def of(
        cls,
        options: Tensor,
        same: Tensor,
        logged: Tensor,
        shares: Tensor,
        charges: Tensor,
        doses: Tensor,
    ) -> "Offer":
        """Judge options against the logged ones. `same` is each one's logged number, or -1."""
        seen = 1 + (shares > 1e-9).nonzero()[:, 0].cpu()
        is_new = ~torch.isin(same, seen) & (same != 0)
        nearest = seen[torch.cdist(options, logged[seen]).argmin(1)]
        low, high = logged[seen].aminmax(dim=0)
        slack = 0.1 * (high - low)
        inside = ((options >= low - slack) & (options <= high + slack)).all(1)
        # An id alone, with no features, says nothing about a candidate that was never logged.
        described = (options[:, 2:] != 0).any(1)
        return cls(
            options,
            nearest.where(is_new, same),
            is_new,
            ~is_new | (inside & described),
            charges,
            doses,
        )


@dataclass(frozen=True)
class Menu:
    """For each subject, a table of options by doses."""

    subjects: Log
    option: Tensor  # (rows or 1, options)
    totals: Tensor  # (totals, rows, options, doses): effects, charges and a one for the share
    level: Tensor  # (rows, totals): what a budget counts beyond the effects
    allowed: Tensor
    familiar: Tensor  # (rows,): whether any action is supported

    def __getitem__(self, rows: Tensor) -> "Menu":
        option = self.option if len(self.option) == 1 else self.option[rows]
        return Menu(
            self.subjects[rows],
            option,
            self.totals[:, rows],
            self.level[rows],
            self.allowed[rows],
            self.familiar[rows],
        )


@dataclass(frozen=True)
class Forecaster:
    """Builds menus from fitted models. The baseline is the control, a dose, or the log itself."""

    models: Models
    control_dose: float | None = None

    @property
    def treats_everyone(self) -> bool:
        return not self.models.logging.has_control and self.control_dose is None

    def menus(self, subjects: Log, offer: Offer, directions: Tensor) -> Iterator[Menu]:
        """Menus in chunks. A long catalogue is cut to the best options in each direction."""
        actions = max(offer.actions, 2 * len(offer.options))
        for rows in chunks(len(subjects), 64 + 4 * actions):
            yield self._menu(self.models.logging.with_features(subjects[rows]), offer, directions)

    def menu(self, subjects: Log, offer: Offer, directions: Tensor) -> Menu:
        parts = list(self.menus(subjects, offer, directions))
        option = torch.cat([part.option.expand(len(part.level), -1) for part in parts])
        return Menu(
            subjects,
            option[:1] if len(offer.options) <= SHORTLIST + 1 else option,
            torch.cat([part.totals for part in parts], 1),
            torch.cat([part.level for part in parts]),
            torch.cat([part.allowed for part in parts]),
            torch.cat([part.familiar for part in parts]),
        )

    def survey(self, subjects: Log, offer: Offer) -> Iterator[Menu]:
        """Menus that between them list the options for all rows alike; at most a few hundred."""
        subjects = self.models.logging.with_features(subjects)
        logged = (~offer.is_new).nonzero()[1:, 0]
        for option in logged[:: -(-len(logged) // REFERENCE_ACTIONS)].split(SHORTLIST):
            yield self._menu(subjects, offer, None, option.to(subjects.x.device)[None])

    def _means(self, x: Tensor, options: Tensor, option: Tensor, doses: Tensor) -> Tensor:
        """Shape (outcomes, rows, options, doses), less each outcome's centre to keep its digits."""
        action = action_columns(options.to(x), option[..., None], doses.to(x))
        inputs = Inputs(x[:, None, None], action)
        return torch.stack([mixture.mean(inputs, centred=True) for mixture in self.models.outcomes])

    def _baseline(self, subjects: Log, x: Tensor) -> Tensor:
        """Shape (outcomes, rows, 1, 1)."""
        logging, first = self.models.logging, subjects.option.new_zeros(1, 1)
        if not self.treats_everyone:
            dose = x.new_tensor([self.control_dose or 0.0])
            return self._means(x, subjects.options, first + (not logging.has_control), dose)
        doses = logging.doses.points if logging.doses else x.new_zeros(1)
        common = logging.option.shares.argsort(descending=True, stable=True).to(x.device)
        option = 1 + common[None, : max(1, 4 * REFERENCE_ACTIONS // len(doses))]
        chance = logging.option.probabilities(subjects.x)[:, option[0] - 1, None]
        if logging.doses:
            chance = chance * logging.cells(subjects.x[:, None], subjects.options[option])
        means = self._means(x, subjects.options, option, doses) * chance
        return means.sum((2, 3), keepdim=True) / chance.sum((1, 2), keepdim=True)

    def _uncentred(self, baseline: Tensor) -> Tensor:
        level = baseline.flatten(1).T.double()
        return level + level.new_tensor([mixture.centre for mixture in self.models.outcomes])

    def logged_level(self, subjects: Log) -> Tensor:
        """Each subject's expected outcomes under the baseline; shape (rows, outcomes)."""
        return self._uncentred(self._baseline(subjects, subjects.inputs(torch.float32).x))

    def _totals(
        self,
        subjects: Log,
        x: Tensor,
        offer: Offer,
        option: Tensor,
        doses: Tensor,
        baseline: Tensor | float,
    ) -> Tensor:
        effects = self._means(x, offer.options, option, doses) - baseline
        charges = (offer.charges.to(x)[option] + subjects.known["charges"].to(x)[:, None]).movedim(
            -1, 0
        )
        rest = torch.cat([charges, charges.new_ones(1, *charges.shape[1:])])[..., None]
        return torch.cat([effects, rest.expand(-1, *effects.shape[1:])])

    def _shortlist(
        self, subjects: Log, x: Tensor, offer: Offer, directions: Tensor, allowed: Tensor
    ) -> tuple[Tensor, Tensor]:
        """Each row's best options at two doses, judged by each outcome's leading fit alone."""
        leading = [replace(m, fits=m.fits[:1], weights=(1.0,)) for m in self.models.outcomes]
        rough = replace(self, models=replace(self.models, outcomes=tuple(leading)))
        option = torch.arange(1, len(offer.options), device=x.device)[None]
        few = offer.doses[sorted({len(offer.doses) // 4, 3 * len(offer.doses) // 4})]
        gains = [
            torch.tensordot(
                directions.to(x), rough._totals(subjects, x, offer, option, dose, 0.0), 1
            )
            for dose in few.split(1)
        ]
        gain = torch.maximum(gains[0], gains[-1])[..., 0].masked_fill_(~allowed, -torch.inf)
        best = (
            gain.topk(SHORTLIST // len(directions)).indices.movedim(0, 1).flatten(1).sort().values
        )
        repeated = torch.cat([torch.zeros_like(allowed[:, :1]), best[:, 1:] == best[:, :-1]], 1)
        return best + 1, allowed.gather(1, best) & ~repeated

    def _menu(
        self, subjects: Log, offer: Offer, directions: Tensor | None, option: Tensor | None = None
    ) -> Menu:
        logging, x = self.models.logging, subjects.inputs(torch.float32).x
        baseline = self._baseline(subjects, x)
        if option is None:
            option = torch.arange(1, len(offer.options), device=x.device)[None]
        logged = offer.logged.to(x.device)
        allowed = (
            logging.option_support(subjects)[:, logged[option[0]] - 1]
            & offer.familiar.to(x.device)[option]
        )
        if logging.has_control:
            allowed = allowed & torch.stack(logging.arm_support(subjects)).all(0)[:, None]
        if directions is not None and option.shape[1] > SHORTLIST:
            option, allowed = self._shortlist(subjects, x, offer, directions, allowed)
        allowed = allowed[..., None]
        if logging.doses:
            columns = offer.options.to(x)[option]
            allowed = allowed & logging.dose_support(
                subjects.x, logged[option], columns, offer.doses.to(x.device)[None]
            )
        if self.control_dose is not None:
            control = offer.doses.new_tensor([self.control_dose]).to(x.device)
            comparable = logging.dose_support(
                subjects.x, option, offer.options.to(x)[option], control[None]
            )
            allowed = allowed & comparable & ((offer.doses.to(control) - control).abs() > 1e-9)
        totals = self._totals(subjects, x, offer, option, offer.doses, baseline)
        level = x.new_zeros(len(x), len(totals), dtype=torch.float64)
        familiar = allowed.flatten(1).any(1)
        if self.treats_everyone:
            level[:, : len(baseline)] = self._uncentred(baseline)
            # Everyone must get something, even a subject unlike any in the log.
            allowed = allowed | ~familiar[:, None, None]
        return Menu(subjects, option, totals, level, allowed.expand_as(totals[0]), familiar)
