"""A workbook's cells, with numbers as the sheet shows them. A formula gives the value that was saved with it.

A gold answer that is shown as 25% or 3.33 means that reply, and not 0.25 or 3.3333. openpyxl has the number formats of
.xlsx. calamine reads .ods and .xls, but only their values.
"""

import contextlib
import datetime
import functools
import io
import re
import warnings
import zipfile
from collections.abc import Callable, Iterator
from dataclasses import dataclass
from decimal import ROUND_HALF_UP, Decimal
from fractions import Fraction
from typing import Any
from xml.etree import ElementTree

from grpo_lite.base.errors import InputError, brief
from grpo_lite.data.records import MAX_BYTES, MAX_ROWS
from grpo_lite.data.tables import tidy

MAX_CELLS = 4 * MAX_ROWS  # calamine holds the whole rectangle up to the last cell in use
_TABLE, _OFFICE = (f"{{urn:oasis:names:tc:opendocument:xmlns:{name}:1.0}}" for name in ("table", "office"))


class FormatUnknown(float):
    """A fraction that the sheet may show as a percentage, or rounded."""


@dataclass(frozen=True)
class Workbook:
    names: list[str]
    visible: list[str]
    rows: Callable[[str], Iterator[list[Any]]]  # of the sheet with that name, from its first row


@contextlib.contextmanager
def open_workbook(raw: bytes, source: str, as_shown: bool) -> Iterator[Workbook]:
    try:
        parts = zipfile.ZipFile(io.BytesIO(raw)).infolist() if zipfile.is_zipfile(io.BytesIO(raw)) else []
        if sum(part.file_size for part in parts) > MAX_BYTES * (1 if as_shown else 4):
            raise InputError(f"{source} is too large once it is unpacked. Save the sheet as CSV, or use a part of it.")
        with warnings.catch_warnings(action="ignore"):  # openpyxl warns of styles and extensions that it skips
            if as_shown and any(part.filename.startswith("xl/") for part in parts):
                yield _with_openpyxl(raw)
            else:
                shown = (_shown_in_ods(raw, source) if parts else None) if as_shown else {}
                yield _with_calamine(raw, shown)
    except (InputError, MemoryError):
        raise
    except Exception as error:  # each library and each layer of the format has its own errors
        raise InputError(
            f"{source} is not a readable spreadsheet ({brief(error, 150)}). Save it again, without a password."
        ) from error


def _with_openpyxl(raw: bytes) -> Workbook:
    import openpyxl

    book = openpyxl.load_workbook(io.BytesIO(raw), read_only=True, data_only=True)

    def rows(name: str) -> Iterator[list[Any]]:
        book[name].reset_dimensions()  # or one stray cell would widen every row
        for cells in book[name].iter_rows():
            yield [
                _cell(_formatted(x.value, x.number_format) if type(x.value) in (int, float) else x.value) for x in cells
            ]

    visible = [sheet.title for sheet in book.worksheets if sheet.sheet_state == "visible"]
    return Workbook([sheet.title for sheet in book.worksheets], visible, rows)


def _formatted(value: float, number_format: str) -> float | str:
    """Applies the part of an Excel number format that changes what number is read."""
    pattern = re.sub(r'"[^"]*"|\[[^\]]*\]|[\\_*].', "", number_format).partition(";")[0]
    if fraction := re.search(r"/(\?+)", pattern):
        return str(Fraction(value).limit_denominator(10 ** len(fraction[1]) - 1))
    if not re.search("[0#]", pattern) or re.search("[eE][-+]|/", pattern):
        return value
    decimals = re.search(r"\.([0#?]*)", pattern)
    return _rounded(value, len(decimals[1]) if decimals else 0, "%" in pattern)


def _rounded(value: float, decimals: int, percent: bool) -> float | str:
    exact = Decimal(f"{value:.15g}") * (100 if percent else 1)
    shown = exact.quantize(Decimal(10) ** -decimals, ROUND_HALF_UP) if exact.adjusted() + decimals < 20 else exact
    return f"{shown:f}%" if percent else float(shown)


def _shown_in_ods(raw: bytes, source: str) -> dict[tuple[str, int, int], float | str]:
    """Returns each number that is shown otherwise than it is stored, by sheet, row and column."""
    shown: dict[tuple[str, int, int], float | str] = {}
    sheet, row, width = "", 0, 0
    content = io.BytesIO(zipfile.ZipFile(io.BytesIO(raw)).read("content.xml"))
    for event, element in ElementTree.iterparse(content, ("start", "end")):
        if (event, element.tag) == ("start", f"{_TABLE}table"):
            sheet, row, width = element.get(f"{_TABLE}name", ""), 0, 0
        if (event, element.tag) != ("end", f"{_TABLE}table-row"):
            continue
        rows, column = range(row, row + int(element.get(f"{_TABLE}number-rows-repeated", 1))), 0
        for cell in element:
            columns = range(column, column + int(cell.get(f"{_TABLE}number-columns-repeated", 1)))
            column, text, value = columns.stop, "".join(cell.itertext()), cell.get(f"{_OFFICE}value")
            width = max(width, column) if text or value else width
            if (text or value) and rows.stop * width > MAX_CELLS:
                raise InputError(f"{source}: the sheet '{sheet}' reaches too far. Delete stray cells, or save as CSV.")
            if value and re.fullmatch(r"[^\d/]*\d[\d.,\s]*[^\d/]*", text):
                number = _as_in_text(float(value), text)
                shown |= {(sheet, y, x): number for y in rows for x in columns if number != float(value)}
        row = rows.stop
        element.clear()
    return shown


def _as_in_text(value: float, text: str) -> float | str:
    """Returns the rounding of `value` that has the digits of `text`, whatever its marks for decimals and thousands."""
    digits = re.sub(r"\D", "", text).lstrip("0")
    for decimals in range(16):
        number = _rounded(value, decimals, "%" in text)
        written = number if isinstance(number, str) else f"{number:.{decimals}f}"
        if re.sub(r"\D", "", written).lstrip("0") == digits:
            return number
    return value


def _with_calamine(raw: bytes, shown: dict[tuple[str, int, int], float | str] | None) -> Workbook:
    """`shown` is None where the formats are not known."""
    import python_calamine

    book = python_calamine.load_workbook(io.BytesIO(raw))
    grid = functools.lru_cache(1)(lambda name: book.get_sheet_by_name(name).to_python(skip_empty_area=False))

    def rows(name: str) -> Iterator[list[Any]]:
        for y, cells in enumerate(grid(name)):
            values = [_cell((shown or {}).get((name, y, x), value)) for x, value in enumerate(cells)]
            yield [FormatUnknown(value) if shown is None and type(value) is float else value for value in values]

    visible = [x.name for x in book.sheets_metadata if x.visible == python_calamine.SheetVisibleEnum.Visible]
    return Workbook(book.sheet_names, visible, rows)


def _cell(value: Any) -> Any:
    if isinstance(value, float):  # a spreadsheet keeps 15 digits, and has no whole numbers
        return int(value) if value.is_integer() and abs(value) < 1e15 else float(f"{value:.15g}")
    if isinstance(value, datetime.date | datetime.time | datetime.timedelta):
        return str(value).removesuffix(" 00:00:00")
    return "" if value is None else tidy(value) if isinstance(value, str) else value
