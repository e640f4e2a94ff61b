import re
import signal
from urllib.error import HTTPError
from urllib.request import ProxyHandler, build_opener

import numpy as np
import pytest

from tests.standins.tflite_models import write_converted


def test_it_counts_parameters_and_operators_and_stores_nothing(cli, cnn, tmp_path):
    summary = cli.json("inspect", cnn)
    assert summary["parameters"] == 8 * 3 * 9 + 8 * 8 * 9 + 8 * 10
    assert (summary["opset"], summary["nodes"], summary["operators"]["Conv"]) == (17, 7, 2)
    assert summary["input_specs"] == [{"name": "image", "dtype": "float32", "shape": ["N", 3, 16, 16]}]
    assert not list((tmp_path / "store").rglob("*"))


def test_it_reads_the_latest_export(cli, cnn):
    cli("export", cnn, "--opset", 18)
    shown = cli("inspect", "latest").stdout
    assert re.search(r"opset +18", shown) and re.search(r"logits +float32 +\[N, 10\]", shown)


def test_netron_serves_the_model_on_loopback_and_not_its_neighbours(cli, cnn, images):
    process = cli.start("inspect", cnn, "--netron", env={"BROWSER": "true"})
    try:
        url = re.search(r"http://127\.0\.0\.1:\d+", process.stderr.readline())[0]
        get = build_opener(ProxyHandler({})).open
        assert get(f"{url}/data/model.onnx").read() == cnn.read_bytes()
        with pytest.raises(HTTPError):
            get(f"{url}/data/{images.name}")
    finally:
        process.send_signal(signal.SIGTERM)
        process.communicate(timeout=30)
    assert process.returncode == 0


def test_a_tflite_file_shows_its_operators_and_scales(cli, tmp_path):
    file = write_converted(tmp_path / "m.tflite", np.ones((5, 3, 4, 4), "f"), input_step=0.5)
    summary = cli.json("inspect", file)
    assert (summary["operators"], summary["parameters"]) == ({"FULLY_CONNECTED": 1}, 240)
    assert re.search(r"serving_default_x:0 +0\.5 +-128", cli("inspect", file).stdout)
