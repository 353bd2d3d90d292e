"""Recall@10 on MovieLens, as in the docs: with semantic ids, without, and by popularity."""

import re
import shutil
from pathlib import Path

import numpy as np
import pandas as pd

import raydata
from benchmarks import harness
from benchmarks.harness import Result, Rows, Session, fresh

FOLDER = harness.WORK / "recommenders"
MODELS = {
    "SemanticSASRec": [],
    "SASRec": ["data.semantic_id_map=null", "data.sequence_length=50"],
}


def prepare() -> None:
    shutil.copytree(
        harness.public_data() / "interactions/ml-latest-small", FOLDER, dirs_exist_ok=True
    )
    page = (harness.ROOT / "docs/recommenders.md").read_text()
    for name, text in zip(
        ("movies", "films"), re.findall(r"(?s)```yaml\n(.*?)```", page), strict=True
    ):
        (FOLDER / f"{name}.yaml").write_text(
            text.replace("sentence-transformers/", f"{harness.ROOT}/.models/")
        )
    raydata.ingest(FOLDER / "movies.yaml", FOLDER / "stores/movies", progress=False)


def swept(model: str) -> Result:
    overrides = [*MODELS[model], f"model_search_space.sasrec.model_class={model}"]
    with harness.scratch_folder() as out:
        report = raydata.sweep(FOLDER / "films.yaml", out, overrides=overrides, progress=False)
    test = report["metrics"]["test"]
    return {
        "recall": test["recall@10"],
        "ndcg": test["ndcg@10"],
    }


def popular(ratings: Path) -> Result:
    """The films that training has most often, without those that the user has rated."""

    events = pd.read_csv(ratings).sort_values(["userId", "timestamp", "movieId"])
    histories = events.groupby("userId")["movieId"].agg(list)
    films = histories.str[:-2].explode().value_counts().index
    ranks = np.array(
        [
            np.append(films[~films.isin(history[:-1])], history[-1]).tolist().index(history[-1]) + 1
            for history in histories
        ]
    )
    return {
        "recall": np.mean(ranks <= 10),
        "ndcg": np.mean((ranks <= 10) / np.log2(ranks + 1)),
    }


def run(_: Session) -> Rows:
    results = {model: fresh(swept, model) for model in MODELS}
    results["The most popular"] = popular(FOLDER / "ratings.csv")
    rows = [
        [name, f"{scores['recall']:.3f}", f"{scores['ndcg']:.3f}"]
        for name, scores in results.items()
    ]
    harness.print_table(["Model", "Recall@10", "NDCG@10"], rows)
    return []
