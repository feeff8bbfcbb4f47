"""`data.map`: the user's function from a row to a row. It runs in a process of its own, as rewards do."""

import contextlib
from pathlib import Path

from grpo_lite.base.errors import InputError
from grpo_lite.base.process import Worker, WorkerError
from grpo_lite.base.progress import with_progress
from grpo_lite.data.records import Records

BATCH, SECONDS = 1000, 600


def apply_map(records: Records, target: str) -> None:
    if (file := target.rpartition(":")[0]).endswith(".py") and not Path(file).is_file():
        raise InputError(f"data.map: {file} does not exist. In a recipe, paths are relative to its folder.")
    rows, records.rows = records.rows, []
    try:
        with contextlib.closing(Worker(target, kind="rows")) as worker:
            for start in with_progress(range(0, len(rows), BATCH), "Running data.map", len(rows), BATCH):
                batch = rows[start : start + BATCH]
                results = worker.call({"rows": [row for _, row in batch]}, SECONDS).value
                for (where, _), (row, error) in zip(batch, results):
                    if error or not isinstance(row, dict | None):
                        records.problems.append(
                            f"{where}: data.map {f'raised {error}' if error else 'should return a dict, or None'}"
                        )
                    elif row is not None:
                        records.rows.append((where, row))
    except WorkerError as error:
        raise InputError(f"data.map cannot run: {error}") from error
    except TimeoutError:
        raise InputError(f"data.map took over {SECONDS} s for {BATCH:,} rows. Prepare the file beforehand.") from None
    if rows and not records.rows and not records.problems:
        raise InputError(f"data.map returned None for every row of {records.source}. It should return the row to keep.")
