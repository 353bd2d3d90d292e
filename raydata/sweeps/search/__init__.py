"""The Tune experiment: its devices, its state and its actors."""
