"""The results file: one entry for each part, written again after every finding."""

import json
from dataclasses import dataclass
from pathlib import Path
from typing import Any


@dataclass(frozen=True)
class Results:
    """One part's entry. The other parts' entries are kept."""

    path: Path
    part: str

    @staticmethod
    def problem_with(path: Path) -> str | None:
        """Says why results cannot be added to this file."""
        if not path.exists():
            return None if path.parent.is_dir() else f"The folder {path.parent} does not exist."
        try:
            json.loads(path.read_bytes())["parts"].keys()
        except (OSError, ValueError, LookupError, TypeError, AttributeError):
            return f"{path} exists, and is not a results file of this benchmark."
        return None

    def read(self) -> dict[str, Any]:
        return self._all_parts()[self.part]

    def begin(self, **details: Any) -> None:
        self._write({"status": "unfinished", "problems": [], **details})

    def add(self, **findings: Any) -> None:
        self._write(self.read() | findings)

    def add_problem(self, problem: str) -> None:
        self.add(problems=[*self.read()["problems"], problem])

    def end(self, seconds: int) -> None:
        part = self.read()
        self.add(status="failed" if part["problems"] else "skipped" if "skipped" in part else "passed", seconds=seconds)

    def _all_parts(self) -> dict[str, Any]:
        return json.loads(self.path.read_bytes())["parts"] if self.path.exists() else {}

    def _write(self, entry: dict[str, Any]) -> None:
        draft = self.path.with_name(f"{self.path.name}.new")
        draft.write_text(json.dumps({"parts": self._all_parts() | {self.part: entry}}, indent=2), encoding="utf-8")
        draft.replace(self.path)
