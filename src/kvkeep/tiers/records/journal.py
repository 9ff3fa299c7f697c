"""What a store's processes have counted and seen, in one bounded file that outlives them."""

import json
from collections import deque
from collections.abc import Callable, Iterable
from contextlib import suppress
from dataclasses import astuple
from typing import Any, NamedTuple, TypeVar

from kvkeep.arrays import Keys, first_half
from kvkeep.metrics.events import Miss, Prefill, Reason
from kvkeep.metrics.recorder import RECENT_LOSSES, RECENT_REQUESTS, Batch, Subject
from kvkeep.metrics.series import UNNAMED, Counter
from kvkeep.policy.pace import Bypass
from kvkeep.tiers.records.database import DamagedDatabaseError, Session, json_fields
from kvkeep.tiers.records.folder import Folder
from kvkeep.tiers.records.healing import HealingDatabase

T = TypeVar("T")

_MOST_MODELS = 4096
_SCHEMA = """
    CREATE TABLE counters (name TEXT, labels TEXT, value REAL, PRIMARY KEY (name, labels));
    CREATE TABLE models (namespace TEXT UNIQUE, model TEXT);
    CREATE TABLE requests (request TEXT);
    CREATE TABLE bypasses (errand TEXT PRIMARY KEY, strikes, until);
    CREATE TABLE losses (block INTEGER UNIQUE, reason TEXT)
"""


class Known(NamedTuple):
    """A namespace that some process has opened."""

    name: str
    description: Any


class Errand(NamedTuple):
    """What a tier may be too slow for."""

    model: str
    tier: str
    operation: str


class Request(NamedTuple):
    time: float
    model: str
    prefill: Prefill


class Journal:
    """Every method raises OSError if the file is locked for too long, or cannot be written."""

    def __init__(self, folder: Folder) -> None:
        self._database = HealingDatabase(folder, "journal.db", lambda: _SCHEMA, self._on_open)
        self._introduced: deque[tuple[str, str]] = deque(maxlen=_MOST_MODELS)
        self._fresh = False

    def write(self, batch: Batch) -> None:
        with self._database.writing() as db:
            models = [(ns.hex(), json.dumps(model)) for ns, model in batch.models.items()]
            db.append("models", _MOST_MODELS, [*(self._introduced if self._fresh else ()), *models])
            db.append("requests", RECENT_REQUESTS, [[_dump(*row)] for row in batch.requests])
            losses = [(first_half(key), reason) for key, reason in batch.losses]
            db.append("losses", RECENT_LOSSES, losses)
            _add_counts(db, batch)
        self._introduced += models
        self._fresh = False

    def counters(
        self, wanted: Iterable[Counter] = Counter
    ) -> dict[Counter, dict[tuple[str, ...], float]]:
        counters: dict[Counter, dict[tuple[str, ...], float]] = {}
        source = "counters WHERE name IN (SELECT value FROM json_each(?))"
        names = [counter.name for counter in wanted]  # a later release may count more
        for counter, labels, value in self._rows(
            _count, "name, json(labels), value", source, names
        ):
            counters.setdefault(counter, {})[labels] = value
        return counters

    def models(self, most: int = _MOST_MODELS) -> dict[bytes, Known]:
        """The most recently opened first."""
        return dict(self._rows(_known, "namespace, json(model)", _latest("models", most)))

    def requests(self, most: int) -> list[Request]:
        """The latest first."""
        return self._rows(lambda row: _load(*row), "json(request)", _latest("requests", most))

    def losses(self, keys: Keys) -> dict[int, Reason]:
        """Why some of these blocks were lost, by their position."""
        source = "json_each(?) CROSS JOIN losses ON block = value"
        blocks = keys[:, 0].tolist()
        return dict(self._rows(lambda at, why: (at, Reason(why)), "key, reason", source, blocks))

    def bypasses(self) -> dict[Errand, Bypass]:
        return dict(self._rows(_bypass, "json(errand), strikes, until", "bypasses"))

    def set_bypass(self, errand: Errand, bypass: Bypass) -> None:
        with self._database.writing() as db:
            db.run("REPLACE INTO bypasses VALUES (?, ?, ?)", json.dumps(errand), *bypass)

    def close(self) -> None:
        self._database.disconnect()

    def _on_open(self) -> None:
        self._fresh = True  # a new file must learn again whose the namespaces are

    def _rows(self, parse: Callable[..., T], columns: str, source: str, *values: object) -> list[T]:
        """A row that `parse` refuses is damage, after which the file is a new and empty one."""
        if not self._database.path.exists():
            return []
        with suppress(DamagedDatabaseError), self._database.reading() as db:
            sql = f"SELECT json_group_array(json_array({columns})) FROM {source}"
            return [parse(*row) for row in db.run(sql, *values)]
        return []


def _latest(table: str, most: int) -> str:
    return f"(SELECT * FROM {table} ORDER BY rowid DESC LIMIT {most:d})"


def _add_counts(db: Session, batch: Batch) -> None:
    namespaces = {s.hex() for _, labels in batch.counts for s in labels if isinstance(s, bytes)}
    names = db.run(
        "SELECT json_group_object(namespace, json(model)) FROM models "
        "WHERE namespace IN (SELECT value FROM json_each(?))",
        list(namespaces),
    )

    def spell(label: Subject) -> str:
        text = names.get(label.hex(), [UNNAMED])[0] if isinstance(label, bytes) else label
        return text.encode(errors="backslashreplace").decode()

    rows = [
        (counter.name, json.dumps(list(map(spell, labels))), amount)
        for (counter, labels), amount in batch.counts.items()
    ]
    add = "ON CONFLICT (name, labels) DO UPDATE SET value = value + excluded.value"
    db.run(f"INSERT INTO counters SELECT {json_fields(3)} FROM json_each(?) WHERE true {add}", rows)
    # Priced here, since the process that restores a prompt is seldom the one that computed it.
    db.run(
        "INSERT INTO counters SELECT ?, seconds.labels, "
        "json_extract(restored.value, '$[2]') * seconds.value / tokens.value "
        "FROM json_each(?) AS restored, counters AS seconds, counters AS tokens "
        "WHERE seconds.name = ? AND tokens.name = ? AND tokens.labels = seconds.labels "
        f"AND seconds.labels = json_extract(restored.value, '$[1]') {add}",
        Counter.SAVED_SECONDS.name,
        [row for row in rows if row[0] == Counter.RESTORED_TOKENS.name],
        Counter.COMPUTE_SECONDS.name,
        Counter.COMPUTED_TOKENS.name,
    )


def _count(name: str, labels: list[str], value: float) -> tuple[Counter, tuple[str, ...], float]:
    if len(labels) != len(Counter[name].labels) or not 0 <= value < 2**80:
        raise ValueError(f"a row of {name} is damaged")
    return Counter[name], tuple(map(str, labels)), value


def _known(namespace: str, model: list[Any]) -> tuple[bytes, Known]:
    name, description = model
    identity = dict(description["identity"])
    return bytes.fromhex(namespace), Known(str(name), description | {"identity": identity})


def _bypass(errand: list[str], strikes: int, until: float) -> tuple[Errand, Bypass]:
    return Errand(*map(str, errand)), Bypass(int(strikes), float(until))


def _dump(time: float, model: str, prefill: Prefill) -> str:
    return json.dumps([time, model, *astuple(prefill)])


def _load(time: float, model: str, prompt: int, restored: int, miss: list[Any] | None) -> Request:
    why = Miss(Reason(miss[0]), *miss[1:]) if miss else None
    return Request(time, model, Prefill(prompt, restored, why))
