"""Small sweeps."""

import contextlib
import shutil
from pathlib import Path
from unittest import mock

import numpy as np
import pandas as pd

import raydata
from raydata.core.cluster import runtime
from raydata.core.store.publishing import run_ingest
from raydata.sweeps import run
from raydata.sweeps.registry import client


def write_rows(path, count=400, labels=("no", "yes"), seed=0):
    """`a` decides the label, with a little noise; `b` and `colour` say nothing."""
    rng = np.random.default_rng(seed)
    a, b = rng.normal(50, 10, (2, count)).round(2)
    label = np.take(labels, (a + rng.normal(0, 1.5, count) > 50).astype(int))
    colour = rng.choice(["red", "blue"], count)
    rows = (f"{n:04},{a[n]},{b[n]},{colour[n]},{label[n]}\n" for n in range(count))
    path.write_text("key,a,b,colour,label\n" + "".join(rows))
    return {"kind": "table", "path": str(path), "target": "label", "drop_columns": ["key"]}


def family(package, name, **grid):
    return {"model_package": package, "model_class": name, "search_grid": grid}


def tree(**grid):
    return family("sklearn.tree", "DecisionTreeClassifier", **grid)


def sweep(data, out, space, **options):
    """In this process, unless the options have `num_workers`.

    It always ingests without actors, whose start is a third of a small sweep on Ray.
    """
    config = {"name": "m", "data": data, "model_search_space": space, "num_workers": 0, **options}
    with (
        mock.patch.object(run, "run_ingest", _ingest_here),
        mock.patch.object(client, "_create_database", copy_database),
    ):
        return raydata.sweep(config, out, progress=False)


def copy_database(file, create=client._create_database):
    """MLflow takes longer to make its tables than a small sweep takes."""
    empty = Path.home() / "empty-registry.db"
    if not empty.exists():
        create(empty)
    shutil.copy(empty, file)


def _ingest_here(*arguments, **options):
    return run_ingest(*arguments, **options | {"num_actors": 0})


@contextlib.contextmanager
def cpus_held(cpus):
    """As another job on the cluster would."""
    from ray.util import placement_group, remove_placement_group

    group = placement_group([{"CPU": cpus}])
    assert group.wait(60)
    try:
        yield
    finally:
        remove_placement_group(group)


def served(out, name="m", **options):
    """The model that is serving, as MLflow loads it."""
    from mlflow import pyfunc

    uri = f"sqlite:///{out}/mlflow.db"
    with runtime.environment(MLFLOW_TRACKING_URI=uri, MLFLOW_REGISTRY_URI=uri):
        return pyfunc.load_model(f"models:/{name}@staging", **options)


def assert_same(answer, table):
    """An answer of MLflow's is a table of raydata's."""
    assert len(answer)
    pd.testing.assert_frame_equal(answer, table.to_pandas(), check_like=True)
