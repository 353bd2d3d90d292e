"""What it means to train, judge and serve a model on each kind of data."""

import pkgutil

from raydata.sweeps.tasks.base import Task

_TASKS = {
    "video": "video:VideoTask",
    "sequences": "sequences:SequenceTask",
    "items": "items:ItemTask",
    "graph": "graph:GraphTask",
    "relations": "relations:RelationTask",
    "table": "table:TableTask",
}


def task_type(kind: str) -> type[Task]:
    found: type[Task] = pkgutil.resolve_name(f"{__name__}.{_TASKS[kind]}")
    return found
