"""Files as the formats layer gives them to a kind."""

import io
import json
import zipfile

import openpyxl
import pyarrow as pa
from pyarrow import feather, parquet

from raydata.core.findings import Progress
from raydata.core.store.ingestion import Ingestion
from raydata.formats.options import ReadOptions, TextOptions
from raydata.records.listing import list_data
from raydata.records.table import RoleTable


class Read:
    """The tables of `path`, and what the summary would say."""

    def __init__(
        self,
        path,
        store,
        task_bytes=None,
        only=(),
        ids=(),
        names=None,
        labels=(),
        unused=(),
        **options,
    ):
        run = Ingestion(str(store), 0, Progress(visible=False))
        self.tables = []
        request = ReadOptions(
            options=TextOptions(**options),
            only=only,
            ids=ids,
            history_fields=names,
            labels=labels,
            unused=unused,
        )
        self.table = RoleTable(
            run, list_data(str(path), run), request, task_bytes=task_bytes, receipts=True
        )
        self.table.map("read", self._collect, None, reusable=False)
        self.warnings = "\n".join(run.warnings)
        self.guesses = "\n".join(run.guesses)
        self.data = next(iter(self.table.data.values()))

    def _collect(self, shards, group, blocks):
        self.tables = self.tables + [block.table for block in blocks]

    def column(self, name):
        return [row[name] for row in self.rows]

    @property
    def rows(self):
        return [row for table in self.tables for row in table.to_pylist()]


def as_parquet(columns, **options):
    buffer = io.BytesIO()
    parquet.write_table(pa.table(columns), buffer, **options)
    return buffer.getvalue()


def as_lines(rows):
    return "".join(f"{json.dumps(row)}\n" for row in rows)


def as_zip(files):
    buffer = io.BytesIO()
    with zipfile.ZipFile(buffer, "w", zipfile.ZIP_DEFLATED) as archive:
        for name, content in files.items():
            archive.writestr(name, content)
    return buffer.getvalue()


def as_feather(table, **options):
    buffer = io.BytesIO()
    feather.write_feather(table, buffer, **options)
    return buffer.getvalue()


def as_workbook(sheets):
    workbook = openpyxl.Workbook(write_only=True)
    for name, rows in sheets.items():
        sheet = workbook.create_sheet(name)
        for row in rows:
            sheet.append(list(row))
    buffer = io.BytesIO()
    workbook.save(buffer)
    return buffer.getvalue()
