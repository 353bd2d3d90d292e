"""One task of an ingest of sequences: write its histories, or first collect their ids."""

from collections import Counter, defaultdict
from collections.abc import Iterable
from dataclasses import dataclass
from typing import NamedTuple, TypedDict

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc

from raydata.core.store.chunks import SplitWriter, Written
from raydata.core.store.shards import Shard, Shards
from raydata.core.store.shuffle import SpillSpan
from raydata.formats.columns import TEXT, array_of, ids_as_text, narrow_ids
from raydata.kinds.sequences.config import SequencesConfig
from raydata.kinds.sequences.encoding import Encoder
from raydata.kinds.sequences.events import Grouping
from raydata.kinds.sequences.fields import Fields
from raydata.kinds.sequences.histories import Rules, distinct_values, text_fields, tidy
from raydata.kinds.sequences.splitting import split_rows
from raydata.kinds.sequences.stats import Tally, empty_tally
from raydata.records.reading import Tables
from raydata.records.vocabulary import join_ids

_SHAPING = {"split", "val_ratio", "test_ratio", "split_seed", "chunk_rows", "fold_case"}


class _Rows(NamedTuple):
    split: str
    where: str
    ids_from_text: bool
    table: pa.Table


class Result(TypedDict):
    #: Fields that turned out to be text and have no map. If there are any, the task stopped there.
    text: list[str]
    #: A column `value` of distinct ids: for each field that awaits its map, and for users in text.
    values: dict[str, Shard]
    splits: dict[str, Written]
    tally: Tally
    item_fields: list[str]
    #: The number of histories, by the power of two at or below their length.
    lengths: dict[str, int]


@dataclass(frozen=True)
class HistoryWriter:
    config: SequencesConfig
    rules: Rules

    def key(self) -> object:
        return [vars(self.rules), self.config.model_dump(include=_SHAPING)]

    def from_files(self, fields: Fields, shards: Shards, split: str, tables: Tables) -> Result:
        tally = empty_tally()
        prepared = ((data, fields.prepare(table, data, tally["counts"])) for data, table in tables)
        rows = (
            _Rows(split, data.uri, data.format in ("histories", "delimited"), table)
            for data, table in prepared
        )
        return self._write(shards, rows, tally)

    def from_events(
        self, grouping: Grouping, shards: Shards, bucket: tuple[str, list[SpillSpan]]
    ) -> Result:
        rows = (
            _Rows(split, self.config.data_folder, True, table)
            for split, table in grouping.histories(
                shards, *bucket, in_order=not self.rules.awaits_maps
            )
        )
        return self._write(shards, rows, empty_tally())

    def _write(self, shards: Shards, tables: Iterable[_Rows], tally: Tally) -> Result:
        rules = self.rules
        config = self.config
        encode = Encoder(rules, shards, tally)
        writer = SplitWriter(shards, config.chunk_rows)
        distinct = defaultdict[str, _Distinct](_Distinct)
        text: set[str] = set()
        item_fields: set[str] = set()
        lengths = Counter[str]()
        for split, where, from_text, table in tables:
            if not table.num_rows:
                continue
            users = array_of(table, rules.user_field)
            if config.fold_case is None and narrow_ids(users).type == TEXT:
                distinct[rules.user_field].add(users)
            histories = tidy(table, rules, where, from_text, tally["counts"], encode.unknown_events)
            if histories is None:
                continue
            if text := text_fields(histories) - set(rules.mapped) - rules.semantic_maps.keys():
                break
            if rules.awaits_maps:
                for name in histories.fields.keys() & set(rules.mapped):
                    distinct[name].add(distinct_values(histories, name))
                continue
            item_fields.add(histories.id_fields[0])
            sizes = histories.lengths
            tally["counts"][f"{split}_events"] += int(sizes.sum())
            for power, count in enumerate(np.bincount(np.log2(sizes.clip(1)).astype(int)).tolist()):
                lengths[str(2**power)] += count
            stored = encode(histories, where, from_text)
            if config.split:
                writer.add({split: stored})
            else:
                writer.add(split_rows(stored, histories.users, split, config))
        values = {name: pa.table({"value": own.values()}) for name, own in distinct.items()}
        return Result(
            text=sorted(text),
            values={name: shards.put_table(table) for name, table in values.items()},
            splits=writer.finish(),
            tally=tally,
            item_fields=sorted(item_fields),
            lengths=lengths,
        )


class _Distinct:
    """Drops repeats only when what it holds has doubled, so that many small arrays cost little."""

    def __init__(self) -> None:
        self._arrays: list[pa.Array] = []
        self._settled = self._added = 0

    def add(self, values: pa.Array) -> None:
        self._arrays.append(values)
        self._added += len(values)
        if self._added > self._settled:
            self._arrays = [self.values()]
            self._settled = len(self._arrays[0])
            self._added = 0

    def values(self) -> pa.Array:
        return pc.unique(join_ids(self._arrays))


def collected_values(name: str, results: Iterable[Result], shards: Shards) -> pa.Array:
    files = [result["values"][name] for result in results if name in result["values"]]
    arrays = [array_of(shards.table(file), "value") for file in files]
    return ids_as_text(pc.unique(join_ids(arrays)))
