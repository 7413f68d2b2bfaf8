"""Tuned choices, in memory and as one small JSON file each. docs/plans.md gives the format."""

import hashlib
import json
import logging
from typing import Any, NamedTuple

from ..errors import ArgumentError
from ..problem.problem import Problem
from ..runtime import store
from .candidates import Candidate
from .keys import key_for

FORMAT = 1
_LARGEST_ENTRY = 1 << 16

_log = logging.getLogger(__name__)


class Entry(NamedTuple):
    choice: Candidate
    effort: str  # "measure" or "exhaustive"
    rows: int  # at which it was timed
    microseconds: float
    timed: int  # how many candidates
    losers: tuple[str, ...]  # a line for each of the closest, and for any that was wrong


_entries: store.Memo[tuple[object, str], Entry] = store.Memo(4096)


def _digest(data: object) -> str:
    return hashlib.sha256(json.dumps(data, sort_keys=True, separators=(",", ":")).encode()).hexdigest()


def file_name(key: dict[str, Any]) -> str:
    return f"plans/{_digest(key)[:32]}.json"


def _read(name: str) -> dict[str, Any]:
    try:
        document = json.loads(store.read(name, _LARGEST_ENTRY))
    except (ValueError, RecursionError):
        return {}
    return document if isinstance(document, dict) else {}


def _parse(document: dict[str, Any], key: dict[str, Any]) -> Entry | None:
    checksum = document.pop("checksum", None)
    if document.get("format") != FORMAT or document.get("key") != key or checksum != _digest(document):
        return None
    match document:
        case {
            "effort": str(effort),
            "rows": int(rows),
            "microseconds": float(time),
            "timed": int(timed),
            "losers": [*losers],
        }:
            try:
                choice = Candidate.from_json(document.get("choice"))
            except ArgumentError:
                return None
            return Entry(choice, effort, rows, time, timed, tuple(map(str, losers)))
    return None


def stored(name: str) -> tuple[dict[str, Any], Entry] | None:
    """Returns an intact file's key and entry, whatever it is for."""
    document = _read(name)
    key = document.get("key")
    entry = _parse(document, key) if isinstance(key, dict) and file_name(key) == name else None
    return (document["key"], entry) if entry else None


def load(problem: Problem) -> Entry | None:
    """Returns a problem's entry, if it has one. The caller must still check that the choice fits the problem."""
    key = key_for(problem)
    name = file_name(key)
    place = store.cache_dir(), name
    entry = _entries.get(place) or _parse(_read(name), key)
    _log.debug("cache %s for %s: %s", "hit" if entry else "miss", problem, name)
    return _entries.keep(place, entry) if entry else None


def save(problem: Problem, entry: Entry) -> None:
    key = key_for(problem)
    name = file_name(key)
    _entries.keep((store.cache_dir(), name), entry)
    present = _read(name).get("format")
    if isinstance(present, int) and present > FORMAT:
        return
    document = {"format": FORMAT, "key": key, **entry._asdict(), "choice": entry.choice.to_json()}
    store.publish(name, json.dumps(document | {"checksum": _digest(document)}, indent=1).encode() + b"\n")


def forget() -> None:
    _entries.forget()
