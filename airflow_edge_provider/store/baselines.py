"""Which artifact each cell is compared against: an appended list of promotions, never rewritten."""

from __future__ import annotations

from collections.abc import Iterator

from airflow_edge_provider.records import Artifact, CellKey, Value, new_id
from airflow_edge_provider.store.history import cell_folder
from airflow_edge_provider.store.store import Store


class Promotion(Value):
    id: str
    cell: CellKey
    artifact_id: str | None  # None takes back the promotion before it
    reason: str


def any_cell(artifact: Artifact) -> CellKey:
    """Stands for every cell of a model, format and precision; for an artifact that no night has seen."""
    return CellKey(model=artifact.model, device="*", variant=f"{artifact.format} {artifact.precision}")


class Baselines:
    def __init__(self, store: Store) -> None:
        self._store = store
        self._root = f"{store.key}/baselines"

    def append(self, cell: CellKey, artifact_id: str | None, reason: str) -> Promotion:
        key = CellKey(model=cell.model, device=cell.device, variant=cell.variant)
        promotion = Promotion(id=new_id("promotion"), cell=key, artifact_id=artifact_id, reason=reason)
        self._store.prepare()
        path = f"{self._root}/{cell_folder(cell)}/{promotion.id}.json"
        self._store.backend.write(path, promotion.model_dump_json().encode())
        return promotion

    def _read(self, folder: str) -> list[Promotion]:
        backend = self._store.backend
        contents = (
            backend.read(f"{self._root}/{folder}/{name}") for name in backend.names(f"{self._root}/{folder}")
        )
        return [Promotion.model_validate_json(content) for content in contents if content]

    def histories(self) -> Iterator[list[Promotion]]:
        """Every cell's promotions, oldest first."""
        return filter(None, map(self._read, self._store.backend.names(self._root)))

    def of(self, cell: CellKey) -> Promotion | None:
        return next(reversed(standing(self._read(cell_folder(cell)))), None)

    def current(self, cell: CellKey, candidate: Artifact) -> Promotion | None:
        """The cell's own baseline, or a later one for all cells like it."""
        wildcard = any_cell(candidate).model_copy(update={"model": cell.model})
        return max(filter(None, map(self.of, (cell, wildcard))), key=lambda each: each.id, default=None)


def standing(history: list[Promotion]) -> list[Promotion]:
    """The promotions that were not taken back. The last is the baseline; the rest are the way back."""
    stack: list[Promotion] = []
    for promotion in history:
        stack = [*stack, promotion] if promotion.artifact_id else stack[:-1]
    return stack
