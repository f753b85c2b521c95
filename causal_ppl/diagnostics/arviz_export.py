"""Export to ArviZ, and the check of a Laplace fit against the posterior it stands for."""

from collections import Counter
from collections.abc import Iterable, Mapping
from dataclasses import dataclass, field, replace
from numbers import Integral
from typing import TYPE_CHECKING, Any

import numpy as np
import pandas as pd
import torch
from torch import Tensor

from causal_ppl.frames.features import Names
from causal_ppl.frames.log import Inputs, Log
from causal_ppl.inference.ensemble.mixture import Mixture
from causal_ppl.inference.estimation.estimates import Estimates
from causal_ppl.inference.fitting.gauss_newton import Fit
from causal_ppl.inference.fitting.jacobians import jacobian
from causal_ppl.models.factors import rule_text
from causal_ppl.models.hazard import Hazard
from causal_ppl.models.likelihood import Likelihood, log_joint
from causal_ppl.models.primitive import Site
from causal_ppl.models.readable import Affine
from causal_ppl.models.rules import Rules
from causal_ppl.runtime import chunks, draw_seed, torch_seed

if TYPE_CHECKING:
    from xarray import DataTree

CHECK_DRAWS, CHECK_ROWS = 1_000, 20_000
MOST_CELLS = 50_000_000


def check_size(draws: Any, max_rows: Any = 1) -> None:
    for name, value in (("draws", draws), ("max_rows", max_rows)):
        if not isinstance(value, Integral) or value < 1:
            raise ValueError(f"`{name}` must be a whole number from 1, not {value!r}.")
    if draws * max_rows > MOST_CELLS:
        raise ValueError(
            f"{draws:,} draws of {max_rows:,} rows exceed {MOST_CELLS:,} numbers. Ask for fewer."
        )


@dataclass
class Export:
    """Collects variables for a DataTree. Each array's first axis runs over all chains' draws."""

    chains: int
    draws: int
    rng: np.random.Generator
    groups: dict[str, dict[str, np.ndarray]] = field(default_factory=dict)
    dims: dict[str, list[str]] = field(default_factory=dict)
    coords: dict[str, Any] = field(default_factory=dict)

    @property
    def count(self) -> int:
        return self.chains * self.draws

    def add(self, group: str, name: str, values: Any, **coords: Any) -> None:
        values = values.cpu().numpy() if isinstance(values, Tensor) else np.asarray(values)
        if not group.endswith("data"):
            values = values.reshape(self.chains, self.draws, *values.shape[1:])
        self.groups.setdefault(group, {})[name] = values
        self.dims[f"{group}/{name}"] = list(coords)
        self.coords |= {dim: np.asarray(labels) for dim, labels in coords.items()}

    def add_estimates(self, name: str, estimates: Estimates, *dims: str) -> None:
        """Bootstrap draws of estimates whose index is the full product of its levels."""
        index = estimates.index
        levels = [index.get_level_values(level).unique() for level in range(index.nlevels)]
        values = estimates.sample(self.count, self.rng).reshape(-1, *map(len, levels))
        self.add("posterior", name, values, **dict(zip(dims, levels, strict=True)))

    def tree(self, **attrs: Any) -> "DataTree":
        from arviz_base import dict_to_dataset
        from xarray import DataTree

        tree = DataTree.from_dict(
            {
                group: dict_to_dataset(
                    variables,
                    attrs={"inference_library": "causal_ppl"},
                    coords=self.coords,
                    dims={name: self.dims[f"{group}/{name}"] for name in variables},
                    sample_dims=[] if group.endswith("data") else ["chain", "draw"],
                    check_conventions=False,
                )
                for group, variables in self.groups.items()
            }
        )
        tree.attrs = attrs
        return tree


def _laplace_draws(fit: Fit, count: int, rng: np.random.Generator) -> tuple[Tensor, Tensor]:
    """Parameter vectors, and their log density up to a constant."""
    white = fit.mean.new_tensor(rng.standard_normal((count, len(fit.mean))))
    return fit.mean + white @ torch.linalg.cholesky(fit.covariance).T, -white.square().sum(1) / 2


def laplace_k(fit: Fit, likelihood: Likelihood) -> float:
    """Pareto k of the posterior over its Laplace fit. NaN if that is exact, or for many rows."""
    from arviz_stats.base import array_stats

    if (fit.program.is_linear and likelihood.family.is_quadratic) or (len(likelihood) > CHECK_ROWS):
        return np.nan
    flats, proposed = _laplace_draws(fit, CHECK_DRAWS, np.random.default_rng(0))
    exact = [log_joint(fit.program, flat, fit.precision, likelihood, fit.noise) for flat in flats]
    # psislw takes the negated log weights. If a few draws have all the weight, its fit is NaN.
    with np.errstate(all="ignore"):
        shape = float(array_stats.psislw((proposed - torch.stack(exact)).cpu().numpy())[1])
    return np.inf if np.isnan(shape) else shape


def _distinct(labels: Iterable[str]) -> list[str]:
    seen: Counter[str] = Counter()
    distinct = []
    for label in labels:
        seen[label] += 1
        distinct.append(label if seen[label] == 1 else f"{label} ({seen[label]})")
    return distinct


def _site_coords(site: Site, names: Names) -> dict[str, Any]:
    node, stem = site.node, site.name.removesuffix(f"_{site.key}")
    if isinstance(node, Rules):
        return {f"{stem}_term": _distinct(rule_text(rule, names) for rule in node.rules)}
    if isinstance(node, Affine):
        labels = [names[column].name for column in node.columns] + ["bias"] * node.settings["bias"]
        return {f"{stem}_column": _distinct(labels)}
    axes = enumerate(site.prior.shape)
    return {f"{site.name}_{'index' if i == 0 else f'unit_{i}'}": range(size) for i, size in axes}


@dataclass(frozen=True)
class ProgramDraws:
    """A program's parameters, drawn from its posterior and from its prior."""

    mixture: Mixture
    fit: Fit
    export: Export
    flats: Mapping[str, Tensor]

    @classmethod
    def of(cls, mixture: Mixture, fit: Fit, names: Names, draws: int, seed: int) -> ProgramDraws:
        rng, chains = np.random.default_rng(seed), mixture.chains if fit is mixture.best else None
        if chains is None:
            # One chain, so that ArviZ gives no R-hat for draws that are independent anyway.
            export, posterior = Export(1, draws, rng), _laplace_draws(fit, draws, rng)[0]
        else:
            export = Export(chains.draws.shape[0], chains.draws.shape[1], rng)
            posterior = chains.draws.flatten(0, 1)
            for name, values in chains.stats.items():
                export.add("sample_stats", name, values.flatten())
        prior = posterior.new_tensor(rng.standard_normal(posterior.shape)) * fit.precision.rsqrt()
        flats = {"posterior": posterior, "prior": prior}
        for group, flat in flats.items():
            params = fit.program.unpack(flat)
            for site in fit.program.sites:
                export.add(
                    group, site.name, params[site.node][site.key], **_site_coords(site, names)
                )
        return cls(mixture, fit, export, flats)

    def _values(self, group: str, inputs: Inputs) -> Tensor:
        """The program's value under each draw; shape (draws, rows)."""
        fit, program, flats = self.fit, self.fit.program, self.flats[group].to(inputs.x)
        if group == "prior" or "sample_stats" in self.export.groups:
            return torch.vmap(lambda v: program.compute(program.unpack(v), inputs), chunk_size=32)(
                flats
            )
        # A Laplace fit is the posterior of the linearised program. Its draws leave a network's
        # curved ridge, so the network itself would predict nonsense from them.
        slopes = jacobian(program, fit.mean if fit.anchor is None else fit.anchor, inputs)
        return program.compute(program.unpack(fit.mean), inputs) + (flats - fit.mean) @ slopes

    def add_effects(self, contrasts: list[list[Log]], weight: Tensor, labels: pd.Index) -> None:
        """The program's own mean effect over the rows. Each contrast is a list of its sides."""
        means = []
        for sides in contrasts:
            total = weight.new_zeros(self.export.count)
            for rows in chunks(len(weight), self.export.count):
                given, *baseline = (
                    self.mixture.family.average(self._values("posterior", side[rows].inputs()))
                    for side in sides
                )
                total += (given - sum(baseline)) @ weight[rows]
            means.append(total / weight.sum())
        self.export.add("posterior", "program_effect", torch.stack(means, 1), treatment=labels)

    def add_ensemble(
        self, contrasts: list[list[Log]], weight: Tensor, labels: pd.Index, rows: Any
    ) -> None:
        """The draws behind `effect`: their mean over these rows and, if labelled, for each.

        A draw is one from the posterior on all rows, plus or minus one refit's deviation.
        """
        mixture, rng, count = self.mixture, self.export.rng, self.export.count
        shares = [refit.weight for refit in mixture.refits]
        part = torch.from_numpy(rng.choice(len(shares) or 1, count, p=shares or None))
        sign = weight.new_tensor(rng.choice([-1.0, 1.0], (count, 1)))
        own = torch.from_numpy(rng.choice(len(mixture.fits), count, p=mixture.weights))
        seeds, effects = [draw_seed(rng) for _ in mixture.fits], []
        for sides in contrasts:
            inputs = [side.inputs() for side in sides]
            (between, _), *refits = mixture.deviations(*mixture.each(inputs))
            drawn = between[own] + sum(sign * gaps[part] for gaps, _ in refits)
            for place, fit in enumerate(mixture.fits):
                derivatives, covariance = mixture.sensitivities(fit, inputs)
                variances, axes = torch.linalg.eigh(covariance)
                shape = int((own == place).sum()), len(axes)
                white = axes.new_tensor(np.random.default_rng(seeds[place]).standard_normal(shape))
                drawn[own == place] += white * variances.clamp(min=0).sqrt() @ axes.T @ derivatives
                for sd, cells in mixture.further_errors(fit, inputs):
                    shared = cells.unique(return_inverse=True)[1]
                    white = sd.new_tensor(rng.standard_normal((shape[0], int(shared.max()) + 1)))
                    drawn[own == place] += white[:, shared] * sd
            effects.append(mixture.moments(*sides)[0] + drawn * mixture.variance_factor**0.5)
        stacked = torch.stack(effects, 1)
        mean = stacked @ weight / weight.sum()
        self.export.add("posterior", "ensemble_effect", mean, treatment=labels)
        if rows is not None:
            self.export.add("posterior", "effect", stacked, treatment=labels, row=rows)

    def add_rows(self, log: Log, labels: Any) -> None:
        """Observed outcomes, predictive draws and the log likelihood, in the outcome's units.

        Each has a value for every independent unit: a row or, with clusters, a cluster's mean.
        `labels` has each row's own label, or its cluster's.
        """
        export, noise, family = self.export, self.fit.noise, self.mixture.family
        seen = ~log.y[:, 0].isnan()
        log, labels = log[seen], labels[seen.cpu().numpy()]
        unit, coords = torch.arange(len(log)).to(log.option), {"row": labels}
        if log.cluster is not None:
            unit = log.cluster.unique(return_inverse=True)[1]
            log = replace(log, cluster=unit)
            coords = {"cluster": labels[np.unique(unit.cpu().numpy(), return_index=True)[1]]}
        likelihood, sizes = Likelihood.of(log, log.y[:, 0], family), torch.bincount(unit)

        def summed(values: Tensor) -> Tensor:
            return values.new_zeros(*values.shape[:-1], len(sizes)).index_add(-1, unit, values)

        observed = {"outcome": log.y[:, 0]}
        if isinstance(family, Hazard):
            observed["outcome"], observed["event"] = family.follow_up(log.y[:, 0])
        for name, values in observed.items():
            export.add("observed_data", name, summed(values.double()) / sizes, **coords)
        for group in self.flats:
            values = self._values(group, log.inputs())
            if group == "posterior":
                density = summed(
                    likelihood.rows(values, noise) - log.weight * family.log_unit(log.y[:, 0])
                )
                if log.cluster is not None:
                    density += torch.vmap(likelihood.cluster_log_probs, (0, None))(values, noise)
                export.add("log_likelihood", "outcome", density, **coords)
            if log.cluster is not None:
                shape = len(values), len(sizes)
                intercepts = export.rng.normal(0, noise.cluster_variance**0.5, shape)
                values = values + values.new_tensor(intercepts)[:, unit]
            with torch_seed(draw_seed(export.rng), values.device):
                drawn = family.decode(likelihood.distribution(values, noise).sample())
            export.add(f"{group}_predictive", "outcome", summed(drawn) / sizes, **coords)
