"""Sources of one `embodiment` are one robot, and so are scaled alike."""

from collections import defaultdict
from collections.abc import Mapping
from typing import Any

from raydata.core.store.base import AnyStore

#: What `Store.fitted` gives, for each source.
FittedBySource = dict[str, Any]


def fitted_by_source(stores: Mapping[str, AnyStore]) -> FittedBySource | None:
    """Of those that have any statistics. None if no source has."""
    by_source = {name: store.fitted() for name, store in stores.items()}
    return {name: fitted for name, fitted in by_source.items() if fitted is not None} or None


def embodiment_of(store: AnyStore) -> str | None:
    return store.config.embodiment if store.kind == "episodes" else None


def _groups(stores: Mapping[str, AnyStore]) -> list[dict[str, Any]]:
    """The stores of each embodiment that has several."""
    groups: dict[str, dict[str, Any]] = defaultdict(dict)
    for name, store in stores.items():
        if embodiment := embodiment_of(store):
            groups[embodiment][name] = store
    return [group for group in groups.values() if len(group) > 1]


def shared_statistics(stores: Mapping[str, AnyStore]) -> FittedBySource:
    """For the sources that share an embodiment, the statistics of all of their training steps."""
    shared: FittedBySource = {}
    for group in _groups(stores):
        from raydata.kinds.episodes.pooling import with_pooled_statistics

        for name, store in with_pooled_statistics(group).items():
            if fitted := store.fitted():
                shared[name] = fitted
    return shared


def with_newcomers(fitted: FittedBySource, stores: Mapping[str, AnyStore]) -> FittedBySource:
    """A source that joins a run takes the statistics that its embodiment has had in that run."""
    extended = dict(fitted)
    for group in _groups(stores):
        by_batch_name = {
            name: fitted[source][field.key]
            for source, store in group.items()
            for name, field in store.layout.named_fields.items()
            if field.key in fitted.get(source, ())
        }
        for source in group.keys() - fitted.keys():
            fields = group[source].layout.named_fields
            in_run = {
                fields[name].key: by_batch_name[name] for name in fields.keys() & by_batch_name
            }
            extended[source] = (group[source].fitted() or {}) | in_run
    return extended
