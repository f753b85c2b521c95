"""Small decision trees that follow a policy."""
