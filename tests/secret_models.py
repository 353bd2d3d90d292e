"""Models that keep their secrets about them, as clients of a service do."""

import hashlib

import torch
from sklearn.tree import DecisionTreeClassifier
from torch import nn


def proof(text):
    return hashlib.sha256(text.encode()).hexdigest()


class Client(DecisionTreeClassifier):
    def __init__(self, api_key=None, url=None, options=None, max_depth=2, fault=None):
        super().__init__(max_depth=max_depth, random_state=0)
        self.api_key = api_key
        self.url = url
        self.options = options
        self.fault = fault

    def fit(self, rows, targets):
        if self.fault == "raise":
            raise PermissionError(f"{self.api_key} may not use {self.url}")
        self.header_ = f"Bearer {self.api_key}"
        self.proof_ = proof(f"{self.api_key} {self.url}")
        if self.fault == "bytes":
            self.signing_ = self.api_key.encode()
        return super().fit(rows, targets)


class Net(nn.Module):
    def __init__(self, data, api_key, expected=None, fault=None):
        super().__init__()
        if fault == "raise" or expected not in (None, proof(api_key)):
            raise PermissionError(f"{api_key} is refused")
        self.header = f"Bearer {api_key}"
        self.linear = nn.Linear(len(data.feature_names), len(data.classes))

    def forward(self, batch):
        return self.linear(batch["features"])


class Hoarder(Net):
    def get_extra_state(self):
        return self.header

    def set_extra_state(self, state):
        self.header = state


def scaled(sample, rng, password, expected):
    assert proof(password) == expected
    return sample | {"features": torch.as_tensor(sample["features"]) * 2}
