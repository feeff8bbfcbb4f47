"""Spreadsheets: choosing the sheet, and finding its header. `workbooks.py` reads the cells."""

import itertools
from collections.abc import Iterable
from typing import Any

from grpo_lite.base.errors import InputError, suggest
from grpo_lite.base.text import as_text
from grpo_lite.data.records import Records
from grpo_lite.data.rules import ReadingRules
from grpo_lite.data.tables import HEADER_WITHIN, HeaderSpec, add_rows
from grpo_lite.data.workbooks import open_workbook

Rank = tuple[bool, bool, int, int]  # see `HeaderSpec.rank`


def read_sheet(raw: bytes, source: str, sheet: str | None, header_spec: HeaderSpec, rules: ReadingRules) -> Records:
    with open_workbook(raw, source, rules.numbers_as_shown) as book:
        if sheet is not None and sheet not in book.names:
            raise InputError(f"{source} has no sheet '{sheet}'. {suggest(sheet, book.names)}")
        headers = {name: _best_header(book.rows(name), header_spec) for name in ([sheet] if sheet else book.visible)}
        filled = {name: header for name, header in headers.items() if header}
        if not filled:
            return Records(source)
        tables = [name for name, (rank, _) in filled.items() if rank[0]] or list(filled)
        if len(tables) > 1 and rules.refuses_to_guess:
            raise InputError(
                f"{source} has questions on the sheets {', '.join(map(repr, tables))}. Name one with the source's "
                f"`sheet`, as in {{path: ..., sheet: {tables[0]}}}, or list a source for each."
            )
        rank, header = filled[tables[0]]
        after, records = 0 if header_spec.columns else -rank[2], Records(source)
        header = list(header_spec.columns or header)
        rows = (
            (number, cells[: len(header)]) for number, cells in enumerate(book.rows(tables[0]), 1) if number > after
        )
        add_rows(records, "row", after, header, rows, header_spec)
        return records


def _best_header(rows: Iterable[list[Any]], header_spec: HeaderSpec) -> tuple[Rank, list[str]] | None:
    first = enumerate((list(map(as_text, cells)) for cells in itertools.islice(rows, 4 * HEADER_WITHIN)), 1)
    return max(((header_spec.rank(cells, number), cells) for number, cells in first if any(cells)), default=None)
