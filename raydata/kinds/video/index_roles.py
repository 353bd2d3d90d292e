"""Which column of an index holds the paths, the labels, the splits and the times."""

from typing import TYPE_CHECKING

import numpy as np

from raydata.core.errors import InputError
from raydata.core.findings import Findings
from raydata.core.io import storage
from raydata.kinds.video.config import VideoConfig
from raydata.kinds.video.index_table import (
    LABEL_NAMES,
    SET_IMAGES,
    IndexTable,
    VideoQuestion,
    split_word,
    usual_times,
)
from raydata.records.roles import first_match
from raydata.records.splits import (
    choose_split_column,
    flagged_split,
    holds_split_names,
    named_splits,
    require_no_split_marks,
)
from raydata.records.templates import PathTemplate
from raydata.records.value_checks import listed

if TYPE_CHECKING:
    from raydata.kinds.video.entries import Entry


def _template_for(table: IndexTable, text: str | None) -> PathTemplate | None:
    """Without a column of that name, `{split}` is the split's word in the index's own name."""
    word = split_word(storage.name(table.uri))
    if text and word and not table.match("split"):
        text = text.replace("{split}", word)
    return PathTemplate(text) if text else None


class IndexRoles:
    """Which column of an index means what."""

    def __init__(self, table: IndexTable, split: str, config: VideoConfig) -> None:
        self._table = table
        self._split = split
        self._config = config
        self.template = _template_for(table, config.path_template)
        fields = self.template.columns if self.template else []
        self.in_paths = [table.find(name, "path_template") for name in fields]
        matches = {key: table.match(wanted) for key, wanted in config.kept.items()}
        #: The column for each key that the batch gets.
        self.kept = {key: name for key, name in matches.items() if name}
        #: The column of `path`, `label`, `split`, `start`, `end` and `duration`, if there is one.
        self.columns = self._named_roles()
        if "path" not in self.columns and not self.template:
            self.columns = {"path": self._path_column()} | self.columns
        seeks_label = not config.label_column and config.label_type != "none"
        if seeks_label and (usual := first_match(LABEL_NAMES, self._spare())):
            self.columns["label"] = usual
        if "split" not in self.columns and (splits := self._split_column()):
            self.columns["split"] = splits
        self._refuse_unread_splits()
        self._refuse_unnamed_times()
        self._refuse_other_unit()
        if seeks_label and "label" not in self.columns and (label := self._only_other_column()):
            self.columns["label"] = label

    def _named_roles(self) -> dict[str, str]:
        config = self._config
        table = self._table
        wanted = {"path": table.bytes_column or config.path_column, **config.time_columns}
        # Test sets are often published without their labels.
        if self._split != "test" or table.match(config.label_column or ""):
            wanted["label"] = config.label_column
        if self._split == "train" or table.match(config.split_column or ""):
            wanted["split"] = config.split_column
        return {role: table.find(name, f"{role}_column") for role, name in wanted.items() if name}

    def _path_column(self) -> str:
        table = self._table
        name = table.path_column()
        if not self._config.images and (stills := table.column_of_stills(name)):
            raise VideoQuestion(
                f"{table.uri}: {stills!r} holds images and no column holds videos; {SET_IMAGES}.",
                {"images": True},
            )
        if name:
            return name
        raise InputError(
            f"{table.uri}: none of {listed(table.names)} holds video paths. Set "
            f"`path_column`, or a `path_template` such as '{{{table.names[0]}}}.mp4'."
        )

    def _spare(self) -> list[str]:
        """The columns that hold something and have no role."""
        table = self._table
        dropped = map(table.match, self._config.drop_columns)
        taken = {*self.columns.values(), *dropped, *table.data.index_columns}
        if table.bytes_column:  # the other member of Hugging Face's struct
            taken.add(f"{table.bytes_column.removesuffix('.bytes')}.path")
        return [name for name in table.names if name not in taken and not table.is_blank(name)]

    def _unused(self) -> list[str]:
        used = {*self.in_paths, *self.kept.values()}
        return [name for name in self._spare() if name not in used]

    def _split_column(self) -> str | None:
        table = self._table
        if self._config.split_by_name is False:
            return None
        names = [name for name in self._spare() if not flagged_split(name)]  # those come later
        columns = {name: table.few_values(name) for name in names}
        otherwise = "name it in `label_column` or `drop_columns`"
        try:
            return choose_split_column(columns, table.uri, otherwise)
        except InputError as error:
            name = next(name for name in columns if holds_split_names(name, columns[name]))
            raise VideoQuestion(str(error), {"split_column": name}) from error

    def _refuse_unread_splits(self) -> None:
        """Flags or numbers may mark the rows that are held out."""
        table = self._table
        if "split" in self.columns or self._split != "train" or self._config.split_by_name is False:
            return
        compared = [table.match(name) for name in self._config.compared_columns]
        unused = [name for name in self._unused() if name not in compared]
        require_no_split_marks(unused, table.uri)
        name = first_match(("split",), unused)
        if name and len(set(map(str, table.cells(name)))) > 1:
            raise InputError(
                f"{table.uri}: the column {name!r} seems to give splits, and does not name them. "
                "Write each value as train, val or test, or list it in `drop_columns`."
            )

    def _refuse_other_unit(self) -> None:
        """Frames that are taken for seconds give other segments, which may still fit the video."""
        names = list(self._config.time_columns.values())
        unit = usual_times(names).get("time_unit")
        if unit and "time_unit" not in self._config.given():
            raise VideoQuestion(
                f"{self._table.uri}: by its name, {names[0]!r} holds {unit}, and times are seconds "
                f"by default. Set `time_unit: {unit}`, or `time_unit: seconds`.",
                {"time_unit": unit},
            )

    def refuse_mixed_splits(self, rows: IndexTable) -> None:
        """An index that is given for `val` or `test` is that split, so it must hold only one."""
        name = self.columns.get("split")
        if name and self._split != "train" and len(named_splits(rows.few_values(name))) > 1:
            raise InputError(
                f"{rows.uri} is given as {self._split}, and its column {name!r} names several "
                "splits. Name it alone in `index_paths` to split by that column, or list the "
                "column in `drop_columns` and not in `split_column`."
            )

    def _refuse_unnamed_times(self) -> None:
        """A row's label may be true of only a few seconds of its video."""
        config = self._config
        unused = self._unused()
        options = usual_times([*unused, *config.time_columns.values()])
        named = {f"{role}_column" for role in config.time_columns}
        if named - {"start_column"}:
            named |= {"end_column", "duration_column"}
        lacking = {
            option: name
            for option, name in options.items()
            if option not in named and (name in unused or name.rpartition(".")[0] in unused)
        }
        if not lacking:
            return
        if "time_unit" in options and not named:
            lacking["time_unit"] = options["time_unit"]
        settings = " and ".join(f"`{option}: {name}`" for option, name in lacking.items())
        raise VideoQuestion(
            f"{self._table.uri} has columns of times that no option names. If each row is a "
            f"segment, set {settings}. If not, list them in `drop_columns`, or remove them.",
            lacking,
        )

    def _only_other_column(self) -> str | None:
        table = self._table
        if table.has_header and len(table.names) > 2:
            return None
        others = [
            name for name in self._unused() if not holds_split_names(name, table.few_values(name))
        ]
        if len(others) > 1:
            raise InputError(
                f"{table.uri} has no header and {len(table.names)} columns. Set `label_column` "
                "to the position of the labels, counted from 0."
            )
        return others[0] if others else None

    def describe(self, rows: IndexTable, first: "Entry") -> str:
        """Which column became what, with the first row as it was read."""
        values = {role: rows.table[name][0].as_py() for role, name in self.columns.items()}
        if isinstance(first.label, tuple):
            values["label"] = list(first.label)
        shown = [f"{role} from {name} ({values[role]!r})" for role, name in self.columns.items()]
        if self.template:
            shown.insert(0, f"path from `path_template` ({first.name!r})")
        for key, value in first.kept.items():
            is_tensor = isinstance(value, np.ndarray)
            text = f"{value.dtype} {list(value.shape)}" if is_tensor else f"{value!r:.50}"
            shown.append(f"kept {key} ({text})")
        return ", ".join(shown)

    def warn_of_unused(self, rows: IndexTable, findings: Findings) -> None:
        """`rows` are those that passed the filter."""
        compared = [rows.match(name) for name in self._config.compared_columns]
        unused = [name for name in self._unused() if name not in compared]
        if unused:
            findings.warn(
                f"{rows.uri} has columns that were not used: {listed(unused)}; set `label_column` "
                "if one holds the labels, and list the others in `keep_columns` or `drop_columns`"
            )
