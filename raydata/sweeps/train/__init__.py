"""One trial: a Ray Train run, or an estimator's fit."""
