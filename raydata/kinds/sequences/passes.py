"""The passes that write histories: one to collect the ids that need a map, and one to encode.

A log that has only gained files is not written again. Its new events become a *layer* of
additions to the chunks that it has.
"""

import functools
from collections.abc import Callable, Sequence
from dataclasses import dataclass, replace

import pyarrow as pa

from raydata.core.order.hashing import digest
from raydata.core.store.ingestion import Ingestion, Task
from raydata.core.store.receipts import receipt_name
from raydata.core.store.shards import Shard
from raydata.core.store.shuffle import Spill
from raydata.core.store.versions import Changes
from raydata.formats.columns import TEXT
from raydata.kinds.sequences import review
from raydata.kinds.sequences.config import SequencesConfig
from raydata.kinds.sequences.content import (
    SequenceContent,
)
from raydata.kinds.sequences.events import EventLog, event_columns
from raydata.kinds.sequences.histories import HistoryRules
from raydata.kinds.sequences.inputs import SequenceFiles
from raydata.kinds.sequences.memory import EarlierHistories, Layer, LayeredLog
from raydata.kinds.sequences.numbering import EarlierIds, category_values, id_values
from raydata.kinds.sequences.splitting import refuse_split_names
from raydata.kinds.sequences.writing import (
    HistoryWriter,
    LaterEvents,
    WrittenHistories,
    collected_values,
)
from raydata.records.names import names_an_id
from raydata.records.splits import MOST_SPLIT_VALUES

_STAGE_VERSION = 5
_GROUP = "histories"
#: Beyond these a log is written whole again, so that merging its chunks stays cheap.
_MOST_LAYERS = 32
_MOST_GROWTH = 0.25
#: Adding fewer events takes less time than starting workers.
_EVENTS_HERE = 1 << 22

#: Runs a writer on all that there is to write.
_Pass = Callable[[HistoryWriter], list[WrittenHistories]]


@dataclass(frozen=True, kw_only=True)
class AllWritten:
    #: With the maps.
    rules: HistoryRules
    results: list[WrittenHistories]
    #: If later events can be added to it.
    log: LayeredLog | None = None
    #: Whether every event of the last version is still there, in the same order.
    only_grew: bool = False
    #: If writing has shown them.
    changes: Changes | None = None


@dataclass(frozen=True)
class Passes:
    config: SequencesConfig
    files: SequenceFiles
    ids: EarlierIds
    run: Ingestion

    def write_files(self, rules: HistoryRules) -> AllWritten:
        fields = self.files.fields

        def on_files(writer: HistoryWriter) -> list[WrittenHistories]:
            work = functools.partial(writer.from_files, fields)
            key = [writer.key(), fields.key()]
            results = self.files.table.map(
                _stage_of(writer), work, key, version=_STAGE_VERSION, group=_GROUP
            )
            return [result for _, result in results]

        writer, results = self._until_written(HistoryWriter(self.config, rules), on_files)
        return AllWritten(rules=writer.rules, results=results)

    def write_log(
        self, rules: HistoryRules, log: EventLog, earlier: EarlierHistories | None
    ) -> AllWritten:
        writer = HistoryWriter(self.config, rules, keeps_short=self._can_grow(log))
        options = digest(writer.key(), vars(log.grouping))
        before = earlier.memory["log"] if earlier and self.config.keep_ids else None
        only_grew = bool(before and before["options"] == options and _goes_on(before, log))
        if earlier and before and only_grew and _has_room(before, log):
            return self._grow(writer, log, before, earlier.content)

        def on_buckets(writer: HistoryWriter) -> list[WrittenHistories]:
            return self._on_layer(writer, log, [_layer_of(writer, log)], [])

        writer, results = self._until_written(writer, on_buckets)
        layered = _layered(options, writer, log, []) if writer.keeps_short else None
        return AllWritten(rules=writer.rules, results=results, log=layered, only_grew=only_grew)

    def _can_grow(self, log: EventLog) -> bool:
        """Whether a new event changes nothing but its own user's history, at a place by its time.

        A log of one bucket is written whole in no time.
        """
        config = self.config
        grouping = log.grouping
        if config.split == "time" or log.spills.keys() != {"train"} or self.files.splits.column:
            return False
        if grouping.k_core or grouping.by_item or config.unknown_items == "drop":
            return False
        has_own_layout = config.context_fields or config.chunk_rows
        return log.bucket_count > 1 and not has_own_layout and not config.is_request

    def _grow(
        self, writer: HistoryWriter, log: EventLog, before: LayeredLog, content: SequenceContent
    ) -> AllWritten:
        rules = replace(
            writer.rules,
            mapped=tuple(before["mapped"]),
            categories=tuple(before["categories"]),
            id_maps={name: id_map["file"] for name, id_map in content["id_maps"].items()},
        )
        layers = before["layers"]
        stored = self._recall(replace(writer, rules=rules), log, layers)
        if layers[-1]["spills"] == len(log.spills["train"]):
            return AllWritten(rules=rules, results=stored, log=before, only_grew=True)

        def on_new_events(writer: HistoryWriter) -> list[WrittenHistories]:
            return self._on_layer(writer, log, [*layers, _layer_of(writer, log)], stored)

        writer = replace(writer, rules=replace(rules, id_maps={}))
        writer, results = self._until_written(writer, on_new_events, rules.id_maps)
        changes = Changes(
            unit="histories",
            added=sum(result["added"] for result in results),
            changed=sum(result["changed"] for result in results),
        )
        layered = _layered(before["options"], writer, log, layers)
        return AllWritten(
            rules=writer.rules, results=results, log=layered, only_grew=True, changes=changes
        )

    def _recall(
        self, writer: HistoryWriter, log: EventLog, layers: list[Layer]
    ) -> list[WrittenHistories]:
        """What the last of these layers left. If any of that is lost, it is made again."""
        keys = _keys_of(log, layers)
        results = [self.run.result(_GROUP, key, version=_STAGE_VERSION) for key in keys]
        if all(results):
            for key in keys:
                self.run.reuse(receipt_name(_GROUP, _STAGE_VERSION, key))
            return results
        stored = self._recall(writer, log, layers[:-1]) if len(layers) > 1 else []
        return self._on_layer(writer, log, layers, stored)

    def _on_layer(
        self,
        writer: HistoryWriter,
        log: EventLog,
        layers: list[Layer],
        stored: list[WrittenHistories],
    ) -> list[WrittenHistories]:
        """Run it on the events of the last of the layers. The others have left `stored`."""
        first = layers[-2]["spills"] if stored else 0
        buckets = log.buckets(first, layers[-1]["spills"])
        jobs: Sequence[object] = buckets
        work: Callable[..., WrittenHistories] = writer.from_events
        if stored:
            jobs = list(map(LaterEvents, buckets, stored))
            work = writer.from_later_events
        keys = _keys_of(log, layers)
        events = sum(span.rows for bucket in buckets for span in bucket.spans)
        return self.run.map(
            _stage_of(writer),
            functools.partial(work, log.grouping),
            [Task(key=key, input=job) for key, job in zip(keys, jobs, strict=True)],
            version=_STAGE_VERSION,
            group=_GROUP,
            runner="here" if stored and events < _EVENTS_HERE else "tasks",
        )

    def _until_written(
        self, writer: HistoryWriter, run_pass: _Pass, seen: dict[str, Shard] | None = None
    ) -> tuple[HistoryWriter, list[WrittenHistories]]:
        """Text needs a map of all its values before any is encoded, and shows up only when read.

        `seen` has the maps of the values that `run_pass` does not come to.
        """
        while True:
            rules = writer.rules
            results = run_pass(writer)
            unmapped = {name for result in results for name in result["text"]} - set(rules.mapped)
            if unmapped:
                rules = replace(rules, mapped=(*rules.mapped, *sorted(unmapped)), id_maps={})
            elif rules.awaits_maps:
                rules = self._with_maps(rules, results, seen or {})
            else:
                return writer, results
            writer = replace(writer, rules=rules)

    def _with_maps(
        self, rules: HistoryRules, results: list[WrittenHistories], seen: dict[str, Shard]
    ) -> HistoryRules:
        """The rules, with a map for each field whose values the `results` have collected."""
        config = self.config
        fields = self.files.fields
        shards = self.run.shards
        item_fields = {name for result in results for name in result["item_fields"]}
        id_fields = {*rules.id_fields, *item_fields}
        id_maps = {}
        categories = []
        for name in rules.mapped:
            spellings = collected_values(name, results, shards, seen.get(name))
            if name in id_fields:
                review.require_field_ids(config, fields, self.files.table, name, spellings)
            else:
                first = spellings[: MOST_SPLIT_VALUES + 1].cast(TEXT)
                refuse_split_names(config, {name: first.to_pylist()})
            if name in id_fields or names_an_id(name):
                # A request's ids are looked up in the model's map, which may have both 2 and 2.0.
                values = id_values(spellings, config.is_request or fields.is_declared(name))
            elif config.fold_case is not None or config.is_request:
                values = id_values(spellings, as_spelled=True)
            else:
                values = category_values(spellings.cast(TEXT), name, self.run)
                categories.append(name)
            first_id = rules.first_id(name)
            entries = self.ids.id_map(name, values, first_id, rules.mapped, name in item_fields)
            if name in item_fields and name not in seen:
                self.ids.note_items(entries, first_id, values, only_grew=False)
            elif name in item_fields and len(self.ids.gone_items):
                met = values._replace(spellings=collected_values(name, results, shards))
                self.ids.note_items(entries, first_id, met, only_grew=True)
            id_maps[name] = shards.put_table(pa.table({"value": entries}))
        return replace(rules, id_maps=id_maps, categories=tuple(categories))


def _stage_of(writer: HistoryWriter) -> str:
    return "collect ids" if writer.rules.awaits_maps else "write"


def _digest_of(spills: Sequence[Spill]) -> str:
    return digest([[spill["file"], spill["schema"], len(spill["bin_rows"])] for spill in spills])


def _layer_of(writer: HistoryWriter, log: EventLog) -> Layer:
    """The one that ends with the log."""
    spills = [spill for in_split in log.spills.values() for spill in in_split]
    sizes = {split: len(in_split) for split, in_split in log.spills.items()}
    key = digest(writer.key(), vars(log.grouping), [] if writer.keeps_short else [*sizes.items()])
    return Layer(spills=len(spills), digest=_digest_of(spills), key=key)


def _layered(options: str, writer: HistoryWriter, log: EventLog, layers: list[Layer]) -> LayeredLog:
    return LayeredLog(
        options=options,
        buckets=log.bucket_count,
        mapped=list(writer.rules.mapped),
        categories=list(writer.rules.categories),
        layers=[*layers, _layer_of(writer, log)],
    )


def _keys_of(log: EventLog, layers: list[Layer]) -> list[object]:
    """Of the task for each bucket."""
    name = digest(layers, log.bucket_count)
    return [[name, number] for number in range(log.bucket_count * len(log.spills))]


def _goes_on(before: LayeredLog, log: EventLog) -> bool:
    """Whether the log begins with all of the events that it had."""
    last = before["layers"][-1]
    return _digest_of(log.spills["train"][: last["spills"]]) == last["digest"]


def _has_room(before: LayeredLog, log: EventLog) -> bool:
    spills = log.spills["train"]
    layers = before["layers"]
    if log.bucket_count != before["buckets"]:
        return False
    if len(spills) == layers[-1]["spills"]:
        return True
    events = [spill["bin_rows"][-1] for spill in spills]
    whole = sum(events[: layers[0]["spills"]])
    columns = {event_columns(spill) for spill in spills}
    is_small = len(layers) < _MOST_LAYERS and sum(events) <= (1 + _MOST_GROWTH) * whole
    return is_small and len(columns) == 1
