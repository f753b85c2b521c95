"""Training a policy, allocating under limits, and valuing plans."""
