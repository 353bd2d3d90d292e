"""The search space, the budget and the Tune experiment."""
