"""Many programs for one outcome, and their average."""
