"""PyG's `Data` and `HeteroData` as feeds, with the splits that they hold."""

import re
from collections.abc import Iterable
from dataclasses import dataclass
from typing import Any

import numpy as np

from raydata.core.config.functions import Unavailable
from raydata.core.errors import ConfigError, InputError
from raydata.core.order.positions import SPLIT_NAMES, SPLITS
from raydata.formats.arrays import load_array
from raydata.records.edge_feeds import Feed, MemoryFeed
from raydata.records.splits import NO_SPLIT

#: Such as `test_idx` and `val_pos_edge_index`.
_HELD_OUT = re.compile(rf"({'|'.join(SPLIT_NAMES)})_\w*(mask|idx|index|indices|ids?|nodes|edges)")


class PygFeed(MemoryFeed):
    """An attribute of a PyG object."""


@dataclass(frozen=True)
class PygStore:
    """What a PyG object has for one type of node or of edge."""

    #: How Python reaches it, for messages.
    name: str
    #: PyG's own storage, which has no types.
    attributes: Any

    def has(self, attribute: str) -> bool:
        return self.attributes.get(attribute) is not None

    def array(self, attribute: str) -> np.ndarray:
        return load_array(self.attributes[attribute], f"{self.name}.{attribute}")

    def feed(self, role: str, attribute: str) -> Feed:
        return PygFeed(role, self.attributes[attribute], f"{self.name}.{attribute}")

    @property
    def masks(self) -> dict[str, str]:
        """The attribute that is each split's mask."""
        attributes = {f"{word}_mask": split for word, split in SPLIT_NAMES.items()}
        return {split: name for name, split in attributes.items() if self.has(name)}

    def edge_splits(self) -> np.ndarray:
        """The code of each edge, by the masks."""
        count = self.array("edge_index").shape[-1]
        codes = np.full(count, NO_SPLIT, np.int8)
        for split, attribute in self.masks.items():
            mask = self.array(attribute).astype(bool)
            where = f"`{self.name}.{attribute}`"
            if mask.shape != (count,):
                raise InputError(
                    f"{where} has the shape {list(mask.shape)}. Give one flag for each of the "
                    f"{count:,} edges."
                )
            twice = np.flatnonzero(mask & (codes != NO_SPLIT))
            if len(twice):
                raise InputError(f"{where}: edge {twice[0]:,} is in two splits. Keep it in one.")
            codes[mask] = SPLITS.index(split)
        return codes

    def require_no_splits(self, used: Iterable[str]) -> None:
        """Refuse a split in a form that is not read, since its members would be trained on."""
        for attribute in sorted(set(self.attributes.keys()) - set(used)):
            if _HELD_OUT.fullmatch(attribute):
                raise InputError(
                    f"`{self.name}.{attribute}` seems to hold a split, which would be lost. Give "
                    "splits as `train_mask`, `val_mask` and `test_mask`, or delete it."
                )


@dataclass(frozen=True)
class PygGraph:
    """A `Data` or a `HeteroData`. The first has one store, for the types that it is given."""

    typed: bool
    nodes: dict[str, PygStore]
    edges: dict[tuple[str, str, str], PygStore]

    @classmethod
    def read(cls, data: Any, untyped: tuple[str, str, str] | None = None) -> "PygGraph":
        """`untyped` is the edge type to give a `Data`. Without it, that is refused."""
        typed = hasattr(data, "edge_types")
        is_pyg = not isinstance(data, str | Unavailable) and hasattr(data, "node_stores")
        if is_pyg and typed:
            nodes = {name: PygStore(f"data[{name!r}]", store) for name, store in data.node_items()}
            edges = {name: PygStore(f"data{[*name]}", store) for name, store in data.edge_items()}
        elif is_pyg and untyped:
            store = PygStore("data", data.node_stores[0])
            nodes = {untyped[0]: store}
            edges = {untyped: store}
        elif is_pyg:
            raise ConfigError(
                "`data` is a PyG Data, and this kind takes a HeteroData. Convert it with "
                "`data.to_heterogeneous()`."
            )
        else:
            classes = "Data or HeteroData" if untyped else "HeteroData"
            raise ConfigError(
                f"`data` takes a PyG {classes} object. A saved one is a pickle, which raydata does "
                "not open: load it yourself and pass it to raydata.ingest."
            )
        for store in edges.values():
            if not store.has("edge_index"):
                raise ConfigError(f"`{store.name}` has no `edge_index`. Give it one.")
        return cls(typed, nodes, edges)
