"""Statistics of a column that can be saved, because none is one subject's exact value."""

from typing import Any

import numpy as np

# A value that this many rows share describes a group. It is the usual minimum for a published cell.
MIN_GROUP = 5
# How finely a point between two values is rounded, as a share of the gap between them.
_GAP_STEP = 1 / 16


def blurred(ordered: np.ndarray, places: Any, group: int = MIN_GROUP) -> np.ndarray:
    """Sorted values at `places`. One that few rows share is averaged with its neighbours."""
    values, group = ordered[places], min(group, len(ordered))
    shared = ordered.searchsorted(values, "right") - ordered.searchsorted(values) >= group
    start = (np.asarray(places) % len(ordered) - group // 2).clip(0, len(ordered) - group)
    neighbours = ordered[start[..., None] + np.arange(group)]
    return np.where(shared, values, (neighbours / group).sum(-1))


def outer_bounds(ordered: np.ndarray, group: int = MIN_GROUP) -> tuple[float, float]:
    """The range of sorted values, rounded outward about as coarsely as its ends are spaced."""
    span, depth = ordered[-1] - ordered[0], min(group, len(ordered))
    if not span:
        return float(ordered[0]), float(ordered[0])
    relative = (ordered - ordered[0]) / span  # so that squares neither overflow nor vanish
    centre, spread = ordered[0] + span * relative.mean(), span * relative.std()

    def outward(end: float, inner: float) -> float:
        if end == inner:
            return float(end)
        step = np.copysign(spread * _power_of_two(abs(end - inner) / spread), end - inner)
        return float(centre + step * (np.floor((end - centre) / step) + 1))

    return outward(ordered[0], ordered[depth - 1]), outward(ordered[-1], ordered[-depth])


def between(low: Any, high: Any) -> Any:
    """A point near the middle of each gap, from which one end does not give away the other."""
    step = _power_of_two((high - low) * _GAP_STEP)
    return np.round((low + high) / 2 / step) * step


def _power_of_two(size: Any) -> Any:
    """The largest one up to `size`, whichever way rounding error has moved it."""
    return 2.0 ** np.floor(np.log2(size) + 1e-4)
