"""Spreadsheets: .xlsx, .xls and .ods. A formula gives the value that was saved with it."""

import datetime
import io
import logging
import zipfile
from typing import Any

from grpo_lite.base.errors import InputError, brief, suggest
from grpo_lite.base.text import as_text
from grpo_lite.data.records import MAX_BYTES, Records
from grpo_lite.data.tables import HEADER_WITHIN, HeaderSpec, add_rows, tidy

log = logging.getLogger(__name__)


def read_sheet(raw: bytes, source: str, sheet: str | None, layout: HeaderSpec) -> Records:
    import python_calamine

    try:
        if (
            zipfile.is_zipfile(io.BytesIO(raw))
            and sum(x.file_size for x in zipfile.ZipFile(io.BytesIO(raw)).infolist()) > 4 * MAX_BYTES
        ):
            raise InputError(f"{source} is too large once it is unpacked. Save the sheet as CSV, or use a part of it.")
        book = python_calamine.load_workbook(io.BytesIO(raw))
        if sheet is not None and sheet not in book.sheet_names:
            raise InputError(f"{source} has no sheet '{sheet}'. {suggest(sheet, book.sheet_names)}")
        shown = [x.name for x in book.sheets_metadata if x.visible == python_calamine.SheetVisibleEnum.Visible]
        grids = {
            name: book.get_sheet_by_name(name).to_python(skip_empty_area=False)
            for name in ([sheet] if sheet else shown)
        }
    except (python_calamine.CalamineError, zipfile.BadZipFile) as error:
        raise InputError(
            f"{source} is not a readable spreadsheet ({brief(error, 150)}). Save it again, without a password."
        ) from error

    headers = {name: max(_headers(grid, layout), default=None) for name, grid in grids.items()}
    filled = {name: header for name, header in headers.items() if header}
    if not filled:
        return Records(source)
    tables = [name for name, (rank, _) in filled.items() if rank[0]] or list(filled)
    if len(tables) > 1:
        log.warning(
            "%s has the sheets %s. Reading the first; the source's `sheet` names another.",
            source,
            ", ".join(map(repr, tables)),
        )
    rank, header = filled[tables[0]]
    after, records = 0 if layout.columns else -rank[2], Records(source)
    rows = ((number, list(map(_cell, cells))) for number, cells in enumerate(grids[tables[0]], 1) if number > after)
    add_rows(records, "row", after, list(layout.columns or header), rows, layout)
    return records


def _headers(grid: list[list[Any]], layout: HeaderSpec) -> list[tuple[tuple[bool, bool, int, int], list[str]]]:
    rows = [(number, list(map(as_text, cells))) for number, cells in enumerate(grid[: 4 * HEADER_WITHIN], 1)]
    return [(layout.rank(cells, number), cells) for number, cells in rows if any(cells)]


def _cell(value: Any) -> Any:
    if isinstance(value, float):  # a spreadsheet shows 15 digits, and has no whole numbers
        return int(value) if value.is_integer() and abs(value) < 1e15 else float(f"{value:.15g}")
    if isinstance(value, datetime.date | datetime.time | datetime.timedelta):
        return str(value)
    return tidy(value) if isinstance(value, str) else value
