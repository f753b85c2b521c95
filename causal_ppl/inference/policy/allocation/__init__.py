"""The one solver for limits, and the plans that rest on it."""
