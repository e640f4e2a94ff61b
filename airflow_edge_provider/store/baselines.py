"""Which artifact each cell is compared against: an appended list of promotions, never rewritten."""

from __future__ import annotations

from collections.abc import Iterator
from datetime import datetime
from typing import Any

from pydantic import Field, ValidationError, model_validator

from airflow_edge_provider.errors import StoreError
from airflow_edge_provider.records import ID_PATTERN, Artifact, Cell, CellKey, Pin, new_id
from airflow_edge_provider.records.migrate import migrated_promotion
from airflow_edge_provider.store.history import cell_folder
from airflow_edge_provider.store.store import Store, age_key, time_of


class Promotion(Pin):
    """One without an ``artifact_id`` takes back the promotion before it."""

    id: str = Field(pattern=r"^promotion-\d{8}-\d{12}-[0-9a-f]{6}$")
    cell: CellKey
    reason: str
    unconfirmed: bool = False  # each cell's next night compares it with the baseline that it replaced
    by_night: bool = False  # a night pinned it by itself, so it accepts no finding

    @model_validator(mode="before")
    @classmethod
    def _migrated(cls, stored: Any) -> Any:
        return migrated_promotion(stored) if isinstance(stored, dict) and "by_night" not in stored else stored

    @property
    def created_at(self) -> datetime:
        return time_of(self.id)


def any_cell(artifact: Artifact) -> CellKey:
    """Stands for every cell of a model, format and precision; for an artifact that no night has seen."""
    return CellKey(model=artifact.model, device="*", variant=f"{artifact.format} {artifact.precision}")


class Baselines:
    def __init__(self, store: Store) -> None:
        self._store = store
        # Each promotion is kept twice, since losing one would bring an older baseline back in silence.
        self._roots = f"{store.key}/baselines", f"{store.key}/baselines-backup"

    def append(
        self, cell: CellKey, pin: Pin, reason: str, *, unconfirmed: bool = False, by_night: bool = False
    ) -> Promotion:
        promotion = Promotion(
            **dict(pin),
            id=new_id("promotion"),
            cell=CellKey(model=cell.model, device=cell.device, variant=cell.variant),
            reason=reason,
            unconfirmed=unconfirmed,
            by_night=by_night,
        )
        self._store.prepare()
        for root in self._roots:
            path = f"{root}/{cell_folder(cell)}/{promotion.id}.json"
            self._store.backend.write(path, promotion.model_dump_json().encode())
        return promotion

    def _read(self, folder: str) -> list[Promotion]:
        """Skipping a damaged promotion would bring an older baseline back in silence."""
        backend, promotions = self._store.backend, []
        keys = {
            name: f"{root}/{folder}/{name}"
            for root in reversed(self._roots)
            for name in backend.names(f"{root}/{folder}")
        }
        for name, key in sorted(keys.items()):
            content = backend.read(key) if ID_PATTERN.fullmatch(name.removesuffix(".json")) else None
            if content is not None:
                try:
                    promotions.append(Promotion.model_validate_json(content))
                except ValidationError as error:
                    raise StoreError(
                        f"the promotion {backend.uri(key)} is damaged",
                        "delete it, and its second copy takes its place; if it has none, promote again",
                    ) from error
        return promotions

    def histories(self) -> Iterator[list[Promotion]]:
        """Every cell's promotions, oldest first."""
        folders = {name for root in self._roots for name in self._store.backend.names(root)}
        return filter(None, map(self._read, sorted(folders)))

    def history(self, cell: CellKey) -> list[Promotion]:
        """The cell's own promotions, and each time that one was taken back, oldest first."""
        return self._read(cell_folder(cell))

    def promotions(self, cell: CellKey) -> list[Promotion]:
        """The cell's own promotions that were not taken back, oldest first."""
        return in_force(self.history(cell))

    def of(self, cell: CellKey) -> Promotion | None:
        return next(reversed(self.promotions(cell)), None)

    def for_candidate(self, cell: CellKey, candidate: Artifact) -> list[Promotion]:
        """The cell's own promotions and those for all cells like it. The last is its baseline."""
        wildcard = any_cell(candidate).model_copy(update={"model": cell.model})
        return sorted([*self.promotions(cell), *self.promotions(wildcard)], key=lambda found: found.id)

    def current(self, cell: CellKey, candidate: Artifact) -> Promotion | None:
        return next(reversed(self.for_candidate(cell, candidate)), None)

    def accepted(self, cell: Cell, night_id: str) -> Promotion | None:
        """The promotion since that night which made the file that the cell ran its baseline."""
        for promotion in self.promotions(cell):
            since = age_key(promotion.id) > age_key(night_id) and not promotion.by_night
            if since and self._store.get(str(promotion.artifact_id), Artifact).sha256 == cell.sha256:
                return promotion
        return None


def in_force(history: list[Promotion]) -> list[Promotion]:
    """The promotions that were not taken back. The last is the baseline; the rest are the way back."""
    stack: list[Promotion] = []
    for promotion in history:
        stack = [*stack, promotion] if promotion.artifact_id else stack[:-1]
    return stack
