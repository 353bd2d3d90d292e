"""Small event logs, and recommenders that need no sweep."""

from types import MappingProxyType

import numpy as np
import pandas as pd
import torch
from helpers import ingest

from raydata.kinds.registry import objective_type
from raydata.sweeps.registry import predicting
from raydata.tasks.jobs import Job

VAL_START = 500
TEST_START = 700
#: Each film's semantic id.
DIGITS = {100 + film: (film // 6, film % 6) for film in range(36)}


def ratings(users=24, seed=0):
    """Some users and the last six films first come after `VAL_START`. No two times are equal."""
    rng = np.random.default_rng(seed)
    parts = []
    for user in range(users):
        count = rng.integers(3, 20)
        first = (0, 0, 450, 720)[user % 4]
        times = np.sort(rng.uniform(first, 1000, count))
        films = 100 + rng.choice(36, count, False, np.arange(46, 10, -1) / 1026)
        part = pd.DataFrame({"user": user, "film": films, "time": times})
        parts.append(part[(part.film < 130) | (part.time >= VAL_START)])
    log = pd.concat(parts, ignore_index=True)
    return log.assign(rating=rng.integers(1, 6, len(log)))


def log_config(log, semantic=False, **options):
    config = {
        "kind": "sequences",
        "data_folder": log,
        "user_id_field": "user",
        "events": {"item_field": "film", "time_field": "time"},
        "split": "time",
        "val_start": VAL_START,
        "test_start": TEST_START,
        "labels": "next_item",
        "min_sequence_length": 2,
        "sequence_length": 8 if semantic else 4,
        "chunk_rows": 5,
    }
    if semantic:
        digits = [(film, *digits) for film, digits in DIGITS.items()]
        config["semantic_id_map"] = pd.DataFrame(digits, columns=["film", "first", "second"])
    return config | options


def log_store(log, out, semantic=False, **options):
    return ingest(log_config(log, semantic, **options), out)


class Untrained:
    """A model with random weights, in place of one from the registry."""

    is_torch = True
    transform = None
    files = MappingProxyType({})

    def __init__(self, data, build):
        torch.manual_seed(0)
        self.data = data
        self.model = build(data).eval()
        self.facts = {"batch_size": 7}
        with torch.no_grad():
            for parameter in self.model.parameters():
                parameter.normal_(std=0.3)

    def objective(self, wanted=(), exclude_seen=True):
        return objective_type(self.data.kind)(self.data, wanted, exclude_seen)

    def run(self, function, batch):
        with torch.no_grad():
            return function(self.model, batch)

    def predict(self, inputs, top_k=3):
        table, self.job = predicting.in_memory(self, inputs, top_k=top_k)
        return table.to_pandas()

    def outcomes(self, batches):
        parts = [self.run(self.objective().outcomes, batch) for batch in batches]
        return {name: np.concatenate([part[name] for part in parts]) for name in parts[0]}

    def outcomes_on(self, data, split, scratch):
        """As the winner and its rival are scored."""
        objective = objective_type(data.kind)(data)
        return self.outcomes(objective.batches_for(self, split, Job(str(scratch), 7, 0)))
