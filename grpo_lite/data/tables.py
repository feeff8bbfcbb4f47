"""What delimited text and spreadsheets share: finding the header, and naming each row's cells."""

import itertools
import logging
from collections.abc import Collection, Iterable, Sequence
from dataclasses import dataclass
from typing import Any

from grpo_lite.base.errors import InputError
from grpo_lite.data.records import Records, plain_name

log = logging.getLogger(__name__)

HEADER_WITHIN = 50  # rows


@dataclass(frozen=True)
class HeaderSpec:
    prompt_names: Collection[str]  # of which the header has one
    columns: Sequence[str] | None = None  # for a table with no header

    def rank(self, cells: Sequence[str], line: int) -> tuple[bool, bool, int, int]:
        """Ranks a row as a candidate header.

        The best is the first row of several cells that names the prompt column.
        """
        width = sum(map(bool, cells))
        return any(plain_name(cell) in self.prompt_names for cell in cells), width > 1, -line, width


def tidy(cell: str) -> str:
    """Strips a cell's spaces. Text of several lines keeps its first line's indentation."""
    bare = cell.strip()
    return bare if "\n" not in bare else cell[: len(cell) - len(cell.lstrip())].rpartition("\n")[2] + bare


def add_rows(
    records: Records,
    unit: str,
    header_line: int,
    header: list[str],
    rows: Iterable[tuple[int, list[Any]]],
    header_spec: HeaderSpec,
) -> None:
    names = [plain_name(name) for name in header]
    if repeated := next((name for name in names if name and names.count(name) > 1), None):
        raise InputError(f"{records.source}, {unit} {header_line}: two columns are named '{repeated}'. Rename one.")
    width = max((at + 1 for at, name in enumerate(header) if name), default=0)
    for line, cells in rows:
        if records.delimiter and any(cells[width:]):
            whose = "data.columns'" if header_spec.columns else "the header's"
            records.problems.append(
                f"line {line}: more cells than {whose} {width}; put quotes around text that holds {records.delimiter!r}"
            )
        elif cells[:width] == header[:width]:
            log.warning("%s, %s %d repeats the header; it is not used as a row.", records.source, unit, line)
        elif any(cell != "" for cell in cells):
            row = {name: cell for name, cell in itertools.zip_longest(header, cells, fillvalue="") if name}
            records.rows.append((f"{unit} {line}", row))
