"""When a cell's baseline was promoted. Only times are shown: a promotion may come from another DAG."""

from __future__ import annotations

from contextlib import suppress
from datetime import datetime

from airflow_edge_provider.analysis.night import has_error
from airflow_edge_provider.errors import StoreError
from airflow_edge_provider.records import Cell, Night
from airflow_edge_provider.report.reader import Reader
from airflow_edge_provider.store.baselines import Baselines


def accepted_at(reader: Reader, night: Night, cell: Cell) -> datetime | None:
    """When the file of a red cell became its baseline."""
    if has_error(cell) and cell.artifact_id:
        with suppress(StoreError):  # the next night reports a damaged promotion
            promotion = Baselines(reader.store_of(night)).accepted(cell, night.id)
            return promotion.created_at if promotion else None
    return None


def promoted_at(reader: Reader, night: Night, cell: Cell) -> list[datetime]:
    """Oldest first, without the automatic first baseline."""
    with suppress(StoreError):
        promotions = Baselines(reader.store_of(night)).promotions(cell)
        return [promotion.created_at for promotion in promotions if not promotion.first]
    return []
