"""Diagnostics, the ArviZ export and the report of a fitted NESTER."""

from collections.abc import Hashable, Sequence
from typing import TYPE_CHECKING, Any

import numpy as np
import pandas as pd
import torch

from causal_ppl.base import Rows
from causal_ppl.diagnostics import arviz_export
from causal_ppl.diagnostics.contrasts import Contrast
from causal_ppl.frames.table import plain, require_choice
from causal_ppl.inference.estimation.nuisance import Nuisance
from causal_ppl.queries.effects import Effects
from causal_ppl.reporting.findings import label
from causal_ppl.reporting.pages import Report
from causal_ppl.reporting.report import effect_report

if TYPE_CHECKING:
    from xarray import DataTree


class EffectChecks(Effects):
    """How far the estimates of a fitted `NESTER` can be trusted."""

    def heterogeneity(
        self,
        data: Any = None,
        *,
        treatment: Any = None,
        baseline: Any = None,
        covariates: Sequence[Hashable] | None = None,
        prob: float = 0.95,
    ) -> pd.DataFrame:
        """Whether effects differ between subjects as predicted, on rows that no search has seen.

        Args:
            data: New logged rows. By default the search is repeated on half of the fitted rows,
                and tested on the other half.
            treatment: One arm or dose. By default each arm, or the upper quartile of doses.
            baseline: By default the control or, for doses without one, their lower quartile.
            covariates: Those to project the effect on; by default up to 20 columns.
            prob: The interval's mass.

        Returns:
            Estimates indexed by (`check`, `treatment`, `term`), each with a two-sided `p_value`
            against zero and the value that was `predicted`. The checks are `rate` (its `qini` is
            the test to read), its `curve`, `calibration` and `projection`.
        """
        pairs = self._pairs(treatment, baseline)

        def contrasts() -> list[Contrast]:
            rows, pilot = self._held_out(data)
            nuisance = Nuisance.of(rows.log, pilot or self._fitted.models)
            return [Contrast.constant(name, nuisance, *pair) for name, pair in pairs.items()]

        return self._heterogeneity(data, covariates, prob, tuple(pairs.items()), contrasts)

    def _pairs(self, treatment: Any, baseline: Any) -> dict[Hashable, tuple[Any, Any]]:
        """Actions and their baseline, by name."""
        treatments, doses = self._treatments, self._schema.actions.doses
        if doses is None:
            arms = [treatments.control, *treatments.listed(None, with_control=False)[1]]
        else:
            place = torch.searchsorted(
                doses.shares.cumsum(0), doses.shares.new_tensor([0.25, 0.75])
            )
            low, high = doses.values[place if place[0] < place[1] else [0, -1]].tolist()
            baseline = low if baseline is None and self._schema.roles.control is None else baseline
            arms = [low if high == (treatments.control if baseline is None else baseline) else high]
        against = treatments.read(baseline, "control")
        pairs = {
            arm if baseline is None else f"{label(arm)} vs {label(baseline)}": (action, against)
            for arm in (arms if treatment is None else [plain(treatment)])
            if (action := treatments.read(arm, "treatment")) != against
        }
        if not pairs:
            raise ValueError(f"treatment={treatment!r} is the baseline itself. Choose another.")
        return pairs

    def _subject_contrasts(self, data: Any) -> tuple[Rows, list[Contrast]]:
        rows, pairs = self._rows(data), self._pairs(None, None)
        nuisance = self._nuisance(rows)
        return rows, [Contrast.constant(name, nuisance, *pair) for name, pair in pairs.items()]

    def sensitivity(
        self,
        data: Any = None,
        *,
        benchmark: Any = None,
        cf_y: float = 0.03,
        cf_d: float = 0.03,
        target: str = "all",
        doses: Sequence[float] | None = None,
        prob: float = 0.95,
    ) -> pd.DataFrame:
        """How far a confounder that was not measured could move each `average_effect`.

        Args:
            data: Logged rows; by default the fitted ones.
            benchmark: Covariates, or lists of them, whose strength the confounder is to have. By
                default, three of the strongest.
            cf_y: The share of the outcome's residual variance that the `given` confounder explains.
            cf_d: The share of the weights' variance that it explains.
            target: As for `average_effect`.
            doses: As for `average_effect`.
            prob: The interval's mass.

        Returns:
            A row per (`treatment`, `confounder`). The effect lies from `bound_lower` to
            `bound_upper`; `lower` and `upper` add sampling error, and `holds` says that they
            exclude zero. With `cf_y` and `cf_d` both at `robustness` the bound reaches zero, and at
            `robustness_interval` its interval does.
        """
        require_choice(target, self._targets, "target")
        actions, index = self._treatments.listed(doses, with_control=False)
        baseline = self._treatments.read(None, "control")

        def effects() -> list[tuple[Contrast, Any]]:
            nuisance = self._nuisance(self._rows(data))
            contrasts = [
                Contrast.constant(name, nuisance, action, baseline, target)
                for name, action in zip(index, actions, strict=True)
            ]
            return [(contrast, contrast.mean()) for contrast in contrasts]

        return self._sensitivity(data, benchmark, (cf_y, cf_d), prob, (target, *index), effects)

    def to_arviz(
        self, data: Any = None, *, program: int = 0, draws: int = 1_000, max_rows: int = 2_000
    ) -> "DataTree":
        """One program's posterior, prior, predictive draws and log likelihood, for ArviZ.

        The posterior also holds bootstrap draws of `average_effect` and, beside them, the
        program's own `program_effect`. A Laplace fit has one chain and the attribute `pareto_k`;
        NUTS has its chains and `sample_stats`.

        Args:
            data: Logged rows for the groups with a value per row; by default the fitted ones. A
                loaded model leaves those groups out unless it is given `data`.
            program: Which row of `programs_`, for `arviz.compare`.
            draws: How many draws of a Laplace fit.
            max_rows: A larger table is sampled down to this many rows, the same for each program.
        """
        mixture, treatments = self._mixture, self._treatments
        require_choice(program, range(len(mixture.members)), "program")
        arviz_export.check_size(draws, max_rows)
        fit, check = mixture.best, {}
        if program:
            fit = arviz_export.member_fit(mixture, int(program), self._likelihood)
            check = {"pareto_k": arviz_export.laplace_k(fit, self._likelihood)}
        elif mixture.chains is None:
            check = {"pareto_k": self._laplace_k()}
        seed = self._fitted.seed
        sampled = arviz_export.ProgramDraws.of(mixture, fit, self._schema.names, draws, seed)
        sampled.export.add_estimates("average_effect", self._average_effect(data), "treatment")
        if data is not None or self._state.rows is not None:
            rows = self._rows(data)
            chosen = rows.log.shuffle(np.random.default_rng(seed))[:max_rows].sort().values
            log = self._training_log[chosen] if data is None else rows.log[chosen]
            log = log if data is None else self._fitted.models.logging.with_features(log)
            actions, index = treatments.listed(None, with_control=False)
            sampled.add_effects(log, actions, treatments.read(None, "control"), index)
            sampled.add_rows(log, rows.frame.index, np.flatnonzero(rows.keep)[chosen.cpu().numpy()])
        return sampled.export.tree(inference="laplace" if check else "nuts", **check)

    def _laplace_k(self) -> float:
        def compute() -> float:
            if self._mixture.chains is not None:
                return np.nan
            return arviz_export.laplace_k(self._mixture.best, self._likelihood)

        return self._summary(None, ("laplace_k",), compute)

    def report(self, data: Any = None, *, prob: float = 0.95) -> Report:
        """The finding in sentences, then the evidence. It displays, and has `save(path)`."""
        has_doses = self.treatment_type_ == "continuous"
        return effect_report(
            self.average_effect(data, prob=prob),
            self.average_outcome(data, prob=prob) if has_doses else None,
            self.program_,
            self._treatments.control,
            self._laplace_k(),
            self._checks(data, prob),
        )

    def _choices(self) -> dict[str, object]:
        control = label(self._treatments.control)
        return super()._choices() | {
            "Treatment type": f"{self.treatment_type_}, against {control}",
            "Outcome": f"{self._schema.roles.outcomes[0]}: {self.family_} family",
            "Inference": "Laplace" if self._mixture.chains is None else "NUTS",
            "Programs averaged": len(self._mixture.members),
        }

    def _formula_text(self) -> str:
        return str(self.program_)

    def _store_summaries(self) -> None:
        for target in self._targets:
            self._average_effect(target=target)
        self._average_outcome()
        self._laplace_k()
        super()._store_summaries()
