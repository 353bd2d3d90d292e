"""GroupLens's ml-latest-small: users who rate movies, split by time."""

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc

from raydata.core.io.storage import File
from raydata.core.store.ingestion import Ingestion
from raydata.formats.columns import TEXT
from raydata.formats.options import ReadOptions, TextOptions
from raydata.kinds.graphs.config import GraphConfig
from raydata.kinds.graphs.datasets.raw import RawFiles
from raydata.kinds.graphs.feeds import ComputedFeed, Feed, MemoryFeed, TableFeed
from raydata.kinds.graphs.inputs import EdgeInput, GraphInput, NodeInput
from raydata.records import named_columns
from raydata.records.encoders import load_encoder
from raydata.records.vocabulary import as_ids, number_ids

_RATES = ("user", "rates", "movie")
_CSV = TextOptions(delimiter=",", header=True)


def _read(run: Ingestion, file: File, text: tuple[str, ...], *numbers: str) -> list[pa.Array]:
    options = ReadOptions(options=_CSV, only=(*text, *numbers), ids=text)
    plan = named_columns.plan_reading(run, [file], options).plan()
    blocks = [block for work in plan for block in named_columns.read_work(options, work)]
    return [
        pa.concat_arrays([block.complete(name, "a value") for block in blocks])
        for name in options.only
    ]


def describe(config: GraphConfig, run: Ingestion) -> GraphInput:
    raw = RawFiles(config, run, "raw/ml-latest-small", "ratings.csv")
    url = "https://files.grouplens.org/datasets/movielens/ml-latest-small.zip"
    raw.fetch(url, ["movies.csv", "ratings.csv"])
    movies = raw["movies.csv"]
    ratings = raw["ratings.csv"]
    ids, titles, genres = _read(run, movies, ("movieId", "title", "genres"))
    users, stars = _read(run, ratings, ("userId",), "rating")
    arguments = (config.title_model, titles.to_pylist(), genres.to_pylist())
    features = ComputedFeed("x", _features, arguments, [movies], rows=len(ids))
    columns = {"source": "userId", "target": "movieId", "time": "timestamp"}
    roles = named_columns.Roles(columns=columns, text=_CSV, drop=("rating",))
    # Labels are whole stars, as in PyG.
    labels = MemoryFeed("y", stars.to_numpy().astype(np.int64), "rating")
    feeds: list[Feed] = [TableFeed([ratings], roles), labels]
    return GraphInput(
        [
            NodeInput("movie", [features], ids=as_ids(ids)),
            NodeInput("user", ids=as_ids(pc.unique(users))),
        ],
        [EdgeInput(_RATES, feeds, add_reverse=True)],
        typed=True,
        defaults={"seed_type": _RATES, "val_ratio": 0.1, "test_ratio": 0.1},
    )


def _features(model: str, titles: list[str], genres: list[str]) -> np.ndarray:
    """The title's embedding, then a flag for each genre in sorted order."""
    encoder = load_encoder(model, "title_model")
    lists = pc.split_pattern(pa.array(genres, TEXT), "|")
    names = pc.unique(lists.flatten()).sort()
    flags = np.zeros((len(titles), len(names)), np.float32)
    flags[lists.value_parent_indices().to_numpy(), number_ids(lists.flatten(), names)] = 1
    return np.hstack([encoder.encode(titles, batch_size=128, show_progress_bar=False), flags])
