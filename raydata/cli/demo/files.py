"""Small generated files for the kinds that read records."""

import json
from collections.abc import Iterable
from typing import Any

import numpy as np

from raydata.core.io import storage


def write_files(folder: str) -> dict[str, dict[str, Any]]:
    """Returns a config for each kind."""
    rng = np.random.default_rng(0)

    def write(name: str, lines: Iterable[str]) -> str:
        if storage.stat(uri := storage.join(folder, name)) is None:
            storage.write_bytes(uri, "".join(f"{line}\n" for line in lines).encode())
        return uri

    walks = [rng.integers(200) + rng.integers(1, 4, n).cumsum() for n in rng.integers(5, 40, 500)]
    histories = (f"{user} {' '.join(map(str, 1 + walk % 200))}" for user, walk in enumerate(walks))
    vectors = rng.normal(size=(200, 4)).round(3).tolist()
    items = (json.dumps({"id": n + 1, "embedding": vector}) for n, vector in enumerate(vectors))
    nodes = rng.integers(400, size=3000)
    others = np.where(
        rng.random(3000) < 0.9, nodes // 100 * 100 + rng.integers(100, size=3000), nodes[::-1]
    )
    triples = (f"n{n}\tplus{step}\tn{(n + step) % 100}" for n in range(100) for step in (1, 2, 5))
    points = rng.uniform(-1, 1, (1500, 2)).round(3)
    rows = (f"{x},{y},{'inside' if x * x + y * y < 0.6 else 'outside'}" for x, y in points)
    edges = (f"{source} {target}" for source, target in zip(nodes, others, strict=True))
    return {
        "sequences": {"data_folder": write("histories.txt", histories), "user_id_field": "user"},
        "items": {"data_folder": write("items.jsonl", items), "item_id_field": "id"},
        "graph": {"edges": write("edges.txt", edges), "num_parts": 4},
        "relations": {"triples": write("triples.tsv", triples), "ratios": [0.8, 0.1, 0.1]},
        "table": {"path": write("points.csv", ["x,y,place", *rows]), "target": "place"},
    }
