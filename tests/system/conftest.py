import json
import shutil
from concurrent.futures import ThreadPoolExecutor, wait
from pathlib import Path

import pytest

from tests.support import models, services
from tests.support.cluster import Cluster
from tests.system.lab import SLOTS, Lab

FLEET = """
project: night
store: s3://edgebench/store
store_conn_id: s3
retries: 0
defaults: {runs: 5, processes: 1, settle_s: 0}
models:
  cnn: {source: cnn.onnx, calibration: images.npz, validation: images.npz}
devices:
  pi: {device: pi, variants: [fp32, int8]}
  nuc: {device: nuc, variants: [fp32]}
  worker_a: {device: local, queue: only_a, variants: [int8]}
  worker_b: {device: local, queue: only_b, variants: [int8]}
"""


@pytest.fixture(scope="session")
def lab(tmp_path_factory, sshd):
    """The topology of docker/compose.yaml, and one more worker, to be killed."""
    folder = tmp_path_factory.mktemp("lab")
    with services.s3(folder, "edgebench") as s3:
        aws = {"conn_type": "aws", "login": s3["aws_access_key_id"], "password": s3["aws_secret_access_key"]}
        aws["extra"] = {key: s3[key] for key in ("endpoint_url", "region_name")}
        env = {
            "AIRFLOW_CONN_S3": json.dumps(aws),
            "AIRFLOW__SCHEDULER__TASK_INSTANCE_HEARTBEAT_TIMEOUT": "60",  # how a killed worker is noticed
        }
        workers = {"a": "default,only_a", "b": "default,only_b", "doomed": "doomed"}
        cluster = Cluster(
            folder / "airflow",
            folder / "store",
            executor="CeleryExecutor",
            slots=SLOTS,
            workers=workers,
            env=env,
        )
        shutil.copy(Path(__file__).with_name("drill_dags.py"), cluster.dags)
        cluster.add_examples("nightly_fleet.py")
        (cluster.dags / "fleet.yaml").write_text(FLEET)
        models.cnn(cluster.dags / "cnn.onnx")
        models.images(cluster.dags / "images.npz")
        with Lab(folder, cluster, sshd, s3) as lab, cluster:
            yield lab


@pytest.fixture(scope="session")
def outcomes(lab, request):
    functions = [getattr(getattr(item, "function", None), "scenario", None) for item in request.session.items]
    with ThreadPoolExecutor(64) as pool:
        yield {function: pool.submit(function, lab) for function in functions if function}
        lab.closing = True


@pytest.fixture
def quiet_lab(lab, outcomes):
    """For a fault that would disturb the scenarios."""
    wait(outcomes.values())
    return lab
