"""A program's structure: A*, scoring, the sampler of rules, and pruning."""
