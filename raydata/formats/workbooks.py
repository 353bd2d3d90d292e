"""A sheet of a workbook as CSV, so that titles, headers and types follow the rules of text."""

import csv
import functools
import io
import re
import zipfile
import zlib
from typing import TYPE_CHECKING, Any, NamedTuple

from raydata.core.errors import InputError, suggest
from raydata.core.io import storage
from raydata.core.io.storage import File, Reader
from raydata.formats.options import Unsettled

if TYPE_CHECKING:
    from python_calamine import CalamineSheet, CalamineWorkbook

MAX_UNPACKED_BYTES = 1 << 30
#: Empty cells count too, since a sheet is loaded as one rectangle.
MAX_CELLS = 1 << 26
_OLD_EXCEL = b"\xd0\xcf\x11\xe0"
_PARTS = {"xl/workbook.xml", "xl/workbook.bin", "content.xml"}
_EXTENT = re.compile(rb'<dimension ref="[A-Z]+\d+:([A-Z]{1,3})(\d{1,9})"')
_LIKE_THOUSANDS = re.compile(r"-?\d{1,3}\.\d{3}")


class Sheet(NamedTuple):
    name: str
    csv: bytes


def is_workbook(reader: Reader) -> bool:
    magic = reader.read_at(0, 4)
    if magic != b"PK\x03\x04":
        return magic == _OLD_EXCEL
    try:
        return not _PARTS.isdisjoint(zipfile.ZipFile(reader).namelist())
    except zipfile.BadZipFile:  # the reader of archives says what is wrong
        return False


def read_sheet(uri: str, name: str | None) -> Sheet:
    """The sheet of that name, or else the only visible one that holds a table."""
    return _read_sheet(storage.require(uri), name)


@functools.lru_cache(maxsize=2)  # a file is opened several times for its layout
def _read_sheet(file: File, name: str | None) -> Sheet:
    from python_calamine import CalamineError, CalamineWorkbook

    content = io.BytesIO(storage.read_bytes(file.uri))
    try:
        _require_bounded(content, file.uri)
        content.seek(0)
        workbook = CalamineWorkbook.from_filelike(content)
        name = name or _only_sheet(workbook, file.uri)
        if name not in workbook.sheet_names:
            raise InputError(
                f"{file.uri} has no sheet {name!r} for `sheet`; "
                f"{suggest(name, workbook.sheet_names)}"
            )
        sheet = workbook.get_sheet_by_name(name)
        text = io.StringIO()
        writer = csv.writer(text)
        if sheet.start:
            # Rows above the first are kept, so that a line's number is that of its row.
            rows = sheet.to_python(preserve_errors=True)
            _fill_merged_cells(rows, sheet)
            writer.writerows([()] * sheet.start[0])
            writer.writerows(map(_cell_text, row) for row in rows)
    except (CalamineError, zipfile.BadZipFile, zlib.error) as error:
        raise InputError(
            f"{file.uri} cannot be read as a workbook ({error}). Save it again, without a password."
        ) from error
    return Sheet(name, text.getvalue().encode())


def _fill_merged_cells(rows: list[list[Any]], sheet: "CalamineSheet") -> None:
    """A cell that spans rows is the value of each. One that spans columns is a title."""
    first_row, first_column = sheet.start or (0, 0)
    for (top, left), (bottom, right) in sheet.merged_cell_ranges or ():
        row = top - first_row
        column = left - first_column
        if left != right or not (0 <= row < len(rows) and 0 <= column < len(rows[row])):
            continue
        value = rows[row][column]
        for below in range(row + 1, min(bottom - first_row + 1, len(rows))):
            if value == "" or rows[below][column] != "":  # so ranges that overlap cost no more
                break
            rows[below][column] = value


def _require_bounded(content: io.BytesIO, uri: str) -> None:
    if not content.getvalue().startswith(b"PK"):
        return
    archive = zipfile.ZipFile(content)
    cells = 0
    for member in archive.namelist():
        if member.startswith("xl/worksheets/"):
            extent = _EXTENT.search(archive.open(member).read(4096))
            cells = max(cells, _column_number(extent[1]) * int(extent[2]) if extent else 0)
    unpacked = sum(member.file_size for member in archive.infolist())
    if cells > MAX_CELLS or unpacked > MAX_UNPACKED_BYTES:
        raise InputError(
            f"{uri} has a sheet that spans over {MAX_CELLS:,} cells, or unpacks to over "
            f"{MAX_UNPACKED_BYTES >> 20:,} MiB. Save its rows as CSV."
        )


def _column_number(letters: bytes) -> int:
    return sum((letter - ord("A") + 1) * 26**at for at, letter in enumerate(reversed(letters)))


def _only_sheet(workbook: "CalamineWorkbook", uri: str) -> str:
    from python_calamine import SheetTypeEnum, SheetVisibleEnum

    sheets = [
        workbook.get_sheet_by_name(sheet.name)
        for sheet in workbook.sheets_metadata
        if sheet.typ == SheetTypeEnum.WorkSheet and sheet.visible == SheetVisibleEnum.Visible
    ]
    # Beside a table, a sheet of one column holds notes.
    tables = [sheet.name for sheet in sheets if sheet.width > 1]
    filled = tables or [sheet.name for sheet in sheets if sheet.start]
    if not filled:
        raise InputError(f"{uri} has no rows. Check the path, or leave the file out.")
    if len(filled) > 1:
        raise Unsettled(
            f"{uri} has the sheets {', '.join(map(repr, filled))}. Set `sheet` under `text` to "
            "one of them.",
            {"sheet": filled[0]},
        )
    return filled[0]


def _cell_text(cell: object) -> str:
    if isinstance(cell, bool):
        return str(cell).upper()
    if not isinstance(cell, float):
        return str(cell)
    if cell.is_integer() and abs(cell) < 1e15:
        return str(int(cell))
    # A number must not be open to a reading with thousands marks.
    return f"{cell}0" if _LIKE_THOUSANDS.fullmatch(str(cell)) else str(cell)
