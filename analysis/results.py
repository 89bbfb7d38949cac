"""A study's stored rows, each joined with the settings and labels of its part."""

import json
from collections import defaultdict
from dataclasses import dataclass
from pathlib import Path
from types import ModuleType
from typing import Any

from experiments.study import Row, file_name


class ResultsError(ValueError):
    """Results that are missing or damaged. The message names the study to run."""


class Absent(LookupError):
    """No row matches. A quick run leaves most rows out."""


@dataclass(frozen=True)
class Results:
    quick: bool
    parts: dict[str, Row]
    rows: list[Row]

    def select(self, table: str, **labels: Any) -> list[Row]:
        found = [row for row in self.rows if (labels | {"table": table}).items() <= row.items()]
        if not found:
            raise Absent(f"no {table} row has {labels}")
        return found

    def groups(self, table: str, *keys: str, **labels: Any) -> dict[Any, list[Row]]:
        """The matching rows that have `keys`, by their value for one key or the tuple of values for several."""
        found = defaultdict(list)
        for row in self.select(table, **labels):
            if row.keys() >= set(keys):
                found[tuple(row[key] for key in keys) if len(keys) > 1 else row[keys[0]]].append(row)
        if not found:
            raise Absent(f"no {table} row has {keys}")
        return dict(found)


def load(study: ModuleType, folder: Path) -> Results:
    name = study.__name__.rpartition(".")[2]
    quick = any(folder.glob("*/*.quick.json")) and not any((folder / name).glob("*.full.json"))
    parts, rows = {}, []
    for part in study.parts(quick):
        path = folder / name / file_name(part, quick)
        try:
            head = parts[part.name] = json.loads(path.read_bytes(), object_hook=_numbers)
            if len(head["rows"]) != head["count"]:
                raise ValueError(f"it has {len(head['rows'])} of its {head['count']} rows")
            rows += [head["settings"] | head["labels"] | {"part": part.name} | row for row in head["rows"]]
        except (OSError, ValueError, KeyError, TypeError) as error:
            rerun = f"python -m {study.__name__}{' --quick' * quick} --out {folder}"
            if isinstance(error, FileNotFoundError):
                raise ResultsError(f"{path} is missing. Run the study {name}: {rerun} --resume") from None
            raise ResultsError(
                f"{path} is damaged ({error}). Run that part of the study {name}: {rerun} --only {part.name}"
            ) from None
    return Results(quick, parts, rows)


def _numbers(value: Any) -> Any:
    """JSON has no infinity and no NaN, so they are stored as text."""
    if isinstance(value, dict):
        return {key: _numbers(entry) if key != "rows" else entry for key, entry in value.items()}
    if isinstance(value, list):
        return [_numbers(entry) for entry in value]
    return float(value) if value in ("inf", "-inf", "nan") else value
