"""How `raydata init` makes a table of whatever no other kind claims."""

import pyarrow as pa
import pyarrow.compute as pc

from raydata.core.errors import InputError
from raydata.core.findings import Findings
from raydata.formats.columns import TEXT
from raydata.formats.options import TextOptions
from raydata.kinds.detection import Evidence, Line, Preview, Proposal, Starter
from raydata.kinds.tables.config import TableConfig
from raydata.kinds.tables.ingest import tidy_columns
from raydata.kinds.tables.splitting import files_by_split
from raydata.kinds.tables.survey import date_column, few_values, repeated_id_column
from raydata.records.splits import MOST_SPLIT_VALUES, flagged_split, holds_split_names, named_splits


class TableStarter(Starter):
    def from_rows(self, preview: Preview) -> Proposal:
        holders = _columns_of_split_names(preview)
        if preview.target and preview.target not in holders:
            target = Line("target", preview.target, "guessed from its name")
        else:
            candidates = [name for name in preview.single_valued if name not in holders]
            last = (candidates or list(preview.columns))[-1]
            target = Line("target", last, "the last column; is that right?")
        lines = [Line("path", preview.path), target]
        features = [name for name in preview.columns if name != target.value]
        split_column = next((name for name in features if holders.get(name)), None)
        if split_column and not self._has_train(preview, split_column, target.value):
            raise InputError(
                f"{self.source}: the column {split_column!r} gives the splits, and no row is in "
                "train. Give the folder that has the training rows too. To train on these rows, "
                f"write a config with `drop_columns: [{split_column}]`."
            )
        if split_column:
            lines.append(Line("split_column", split_column, "it seems to give the splits"))
        ids = list(filter(preview.hardly_repeats, features))
        nested = [name for name in features if _is_no_feature(preview.columns[name])]
        unclear = [name for name in features if name in holders and name != split_column]
        reasons = ["these hardly repeat, like ids"] if ids else []
        reasons += [f"{name} holds what is no feature" for name in nested]
        reasons += [f"{name} may name splits, which are NOT used" for name in unclear]
        if reasons:
            lines.append(
                Line(
                    "drop_columns", list(dict.fromkeys(ids + nested + unclear)), "; ".join(reasons)
                )
            )
        lines.append(Line("normalize", "standard", "or minmax, or false"))
        if not (preview.has_splits or split_column):
            lines.append(Line("test_size", 0.2, optional=True))
            lines += _ways_to_split(preview, features)
        return Proposal(Evidence.NONE, lines + preview.text_lines)

    def _has_train(self, preview: Preview, name: str, target: str) -> bool:
        """A file of one held-out split has no row for it. Other files may have them further on."""
        if "train" in named_splits(pc.unique(preview.columns[name]).to_pylist(), name):
            return True
        text = TextOptions(**preview.text)
        config = TableConfig(path=self.source, target=target, text=text)
        files = files_by_split(config, Findings()).get("train", [])
        return "train" in named_splits(few_values(config, files, [name])[name], name)


def _is_no_feature(column: pa.Array) -> bool:
    try:
        tidy_columns(pa.table({"column": column}), "")
    except InputError:
        return True
    return False


def _columns_of_split_names(preview: Preview) -> dict[str, bool]:
    """For each, whether all of its values name a split."""
    holders = {}
    for name, column in preview.columns.items():
        if flagged_split(name):
            holders[name] = name == preview.split_column
        elif column.type == TEXT:
            values = pc.unique(column)[: MOST_SPLIT_VALUES + 1].to_pylist()
            if holds_split_names(name, values):
                holders[name] = None not in named_splits(values) and not column.null_count
    return holders


def _ways_to_split(preview: Preview, features: list[str]) -> list[Line]:
    columns = {name: preview.columns[name] for name in features}
    lines = []
    if ids := repeated_id_column(columns):
        lines.append(Line("split_key", ids, "to test on new ids", optional=True))
    if dates := date_column(columns):
        lines.append(Line("split", "time", "to test on the latest rows", optional=True))
        lines.append(Line("time_column", dates, optional=True))
    return lines
