"""The Tune experiment: its devices, its ledger and its actors."""
