"""Small reference models, one for each kind. Each is built as `Model(data, **params)`.

A trial's folder is named by its model's module and class, and saved weights by its attributes. So
renaming any of these loses what users have stored.
"""

from raydata.models.clips import ClipClassifier
from raydata.models.mlp import MLP
from raydata.models.policy import BehaviourCloning
from raydata.models.probe import ColumnProbe
from raydata.models.relational import RelationalModel
from raydata.models.sage import GraphSAGE
from raydata.models.sasrec import SASRec
from raydata.models.semantic import SemanticSASRec

__all__ = [
    "MLP",
    "BehaviourCloning",
    "ClipClassifier",
    "ColumnProbe",
    "GraphSAGE",
    "RelationalModel",
    "SASRec",
    "SemanticSASRec",
]
