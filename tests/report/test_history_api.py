import statistics

import pytest

from airflow_edge_provider.errors import InputError
from airflow_edge_provider.history import History
from tests.support.nights import EXTRA_LAYER, Nights, keys

CELLS = keys(2, 1)


def test_a_notebook_reads_cells_records_samples_and_layers(store):
    fleet = Nights(store)
    nights = [fleet.add(CELLS, days_ago=2), fleet.add(CELLS, {CELLS[0]: "offline"}, days_ago=1)]
    nights.append(fleet.add(CELLS, {CELLS[0]: "slower"}))
    history = History()

    rows = history.cells(model="resnet50", variant="fp32")
    assert [(row["created_at"], row["median_ms"]) for row in rows] == [
        (night.created_at, night.cells[0].median_ms) for night in nights
    ]
    assert {row["night_id"] for row in history.cells(nights=2)} == {night.id for night in nights[1:]}
    assert history.cells(device="other") == []

    profile_id = rows[-1]["profile_id"]
    assert statistics.median(history.samples(profile_id)) == pytest.approx(rows[-1]["median_ms"], rel=0.02)
    assert history.layers(profile_id)[-1]["name"] == EXTRA_LAYER
    store.tag(profile_id, {"seen": "yes"})
    assert history.records(tags={"seen": "yes"}) == [history.get(profile_id)]
    assert [record["id"] for record in history.records(kind="night", limit=1)] == [nights[-1].id]


def test_a_misspelt_project_is_not_an_empty_history(store):
    Nights(store.for_project("vision")).add(CELLS[:1])
    with pytest.raises(InputError, match="did you mean 'vision'"):
        History(store.location, "vison")
