"""The fleet DAG on CeleryExecutor, with PostgreSQL, Redis, an S3 server and two workers."""

import boto3

from tests.system.lab import MARKS, scenario

pytestmark = MARKS


@scenario
def test_a_night_runs_on_workers_that_share_only_the_store(lab):
    for name in ("pi", "nuc"):
        lab.connect(name, lab.sshd.device(lab.folder / name, conn_timeout=60))
    run = lab.finish(lab.cluster.trigger("edgebench_night")).assert_green()
    night = run.xcom("report")
    assert sorted((cell["device"], cell["variant"], cell["status"]) for cell in night["cells"]) == [
        ("nuc", "fp32", "ok"),
        ("pi", "fp32", "ok"),
        ("pi", "int8", "ok"),
        ("worker_a", "int8", "ok"),
        ("worker_b", "int8", "ok"),
    ]
    assert all(cell["median_ms"] > 0 for cell in night["cells"])
    key = night["report_uri"].removeprefix("s3://edgebench/")
    assert b"worker_b" in boto3.client("s3", **lab.s3).get_object(Bucket="edgebench", Key=key)["Body"].read()
    assert "deprecated" not in lab.cluster.log(run, "cnn.fp32_on_pi")
    # One worker built the INT8 model, and both ran it.
    built = run.xcom("cnn.build_int8")["sha256"]
    for name in "ab":
        home = lab.cluster.home / "workers" / name
        assert (home / "work" / "files" / built).is_dir()
        assert not (home / ".local" / "share" / "edgebench").exists()
    deferred = "select count(*) from log where dag_id = 'edgebench_night' and event = 'deferred'"
    assert lab.cluster.query(deferred)[0][0] >= 3
