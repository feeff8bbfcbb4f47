"""Delimited text as spreadsheets save it. Every cell stays text, so `007` stays `007`."""

import contextlib
import csv
import io
import itertools
import re
from collections.abc import Callable, Iterator
from typing import Any

from grpo_lite.base.errors import InputError
from grpo_lite.base.progress import with_progress
from grpo_lite.data.records import MAX_CELL, Records, require_few_rows
from grpo_lite.data.tables import HEADER_WITHIN, HeaderSpec, add_rows


def read_csv(
    text: str, source: str, header_spec: HeaderSpec, delimiter: str | None, tidy: Callable[[str], str], room: int
) -> Records:
    csv.field_size_limit(max(csv.field_size_limit(), MAX_CELL))
    if header_spec.columns:
        delimiter, header_line, header = (
            delimiter or _delimiter_for(text, len(header_spec.columns)),
            0,
            list(header_spec.columns),
        )
    else:
        delimiter, header_line, header = _find_header(text, header_spec, delimiter)
    if text.count("\n") > room:  # a quoted cell may span lines, so it takes a count to be sure
        lines = (match[0] for match in re.finditer(r"[^\n]*\n|[^\n]+", text))
        with contextlib.suppress(csv.Error):  # reading will say where
            require_few_rows(source, filter(any, csv.reader(lines, delimiter=delimiter)), room + bool(header_line))
    records = Records(source, delimiter=delimiter)
    rows = ((line, list(map(tidy, cells))) for line, cells in _rows(text, delimiter, header_line, source))
    add_rows(
        records, "line", header_line, header, with_progress(rows, f"Reading {source}", text.count("\n")), header_spec
    )
    return records


def _reader(text: str, delimiter: str) -> Any:
    return csv.reader(io.StringIO(text), delimiter=delimiter, skipinitialspace=delimiter != " ")


def _rows(text: str, delimiter: str, after_line: int, source: str) -> Iterator[tuple[int, list[str]]]:
    lines = text.split("\n")
    reader, line = _reader(text, delimiter), 1
    try:
        for cells in reader:
            # A quote left open swallows the rows after it. Such a record spans lines, and is not strict CSV.
            if reader.line_num > line or reader.line_num >= len(lines) - 1:
                record = "\n".join(part.rstrip() for part in lines[line - 1 : reader.line_num])
                record = delimiter.join(part.rstrip(" ") for part in record.split(delimiter))
                list(csv.reader(io.StringIO(record), delimiter=delimiter, skipinitialspace=True, strict=True))
            if line > after_line:
                yield line, cells
            line = reader.line_num + 1
    except csv.Error as error:
        raise InputError(
            f"{source}, line {line}: a quote is not closed, or a cell is over {MAX_CELL:,} characters ({error}). "
            'Inside a quoted cell, write a quote as "".'
        ) from error


def _find_header(text: str, header_spec: HeaderSpec, delimiter: str | None) -> tuple[str, int, list[str]]:
    """Returns the delimiter, the header's line number and its cells."""
    best: tuple[tuple[bool, bool, int, int], str, list[str]] = (False, False, -(2**31), 0), ",", []
    for candidate in delimiter or ",;\t|":
        reader = _reader(text[: MAX_CELL // 2], candidate)
        for cells in itertools.islice(filter(any, reader), HEADER_WITHIN):
            header = [cell.strip() for cell in cells]
            if (rank := header_spec.rank(header, reader.line_num)) > best[0]:
                best = rank, candidate, header
    return best[1], -best[0][2], best[2]


def _delimiter_for(text: str, width: int) -> str:
    """Returns the delimiter that gives the most rows of that width.

    Ties go to the rarest in prose: `1,5` may be a number.
    """

    def fitting(delimiter: str) -> int:
        rows = itertools.islice(_reader(text[: MAX_CELL // 2], delimiter), 20 * HEADER_WITHIN)
        return sum(len(cells) == width for cells in rows)

    return max("\t|;,", key=fitting)
