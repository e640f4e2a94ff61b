"""A detector and a segmenter, from folders of pictures through one night on real Airflow and a real sshd."""

from pathlib import Path

from tests.fleet.test_on_airflow import add_fleet, by_key
from tests.support import shapes


def test_their_int8_keeps_map_and_mean_iou(airflow, board, tmp_path_factory):
    trained = {"detector": shapes.detector(tmp_path_factory), "segmenter": shapes.segmenter(tmp_path_factory)}
    airflow.env |= board.connection("pi")
    add_fleet(
        airflow,
        models={name: {"source": str(model.model), **model.options()} for name, model in trained.items()},
        report_samples=True,
        devices={"pi": {"device": "pi", "variants": ["fp32", "int8"]}},
    )
    night = airflow.test("edgebench_default").assert_green().xcom("gate")
    cells = by_key(night)
    for name, figures in (("detector", ("detection", "map")), ("segmenter", ("segmentation", "miou"))):
        fp32, int8 = cells[name, "pi", "fp32"], cells[name, "pi", "int8"]
        assert (int8["status"], int8["verified"], int8["model_task"], int8["metric"]) == (
            "ok",
            True,
            *figures,
        )
        assert fp32["score"] > 0.7 and abs(fp32["score"] - int8["score"]) <= 0.01
        assert 0.9 <= int8["agreement"] <= fp32["agreement"] == 1
    assert "data:image/jpeg" in Path(night["report_uri"]).read_text()
