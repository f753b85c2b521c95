"""How the log chose its actions: propensities, support and weights."""
