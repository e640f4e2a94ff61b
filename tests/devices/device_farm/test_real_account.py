"""One billed run, of about a minute, with boto3's usual credentials and the official benchmark_model."""

import os

import pytest

from airflow_edge_provider.devices.address import open_device
from airflow_edge_provider.steps.measure.profile import ProfileStep

PROJECT_ARN = os.environ.get("EDGEBENCH_TEST_PROJECT_ARN")


@pytest.mark.hardware
@pytest.mark.timeout(3600)
@pytest.mark.skipif(not PROJECT_ARN, reason="set EDGEBENCH_TEST_PROJECT_ARN to pay for one Device Farm run")
def test_a_real_phone_profiles_a_model_on_its_gpu(model, run_step):
    name = os.environ.get("EDGEBENCH_TEST_PHONE", "Samsung Galaxy S24")
    phone = open_device({"phone": name, "project_arn": PROJECT_ARN})
    profile = run_step(ProfileStep.of(model=model, target="gpu"), phone, timeout_s=300, lock_timeout_s=3000)
    assert profile.latency_ms.median > 0 and profile.slowest_layers
    assert profile.layers_by_compute_unit == {"GPU": 2}
    assert profile.device_state["build"] and profile.details["device_farm"]["device_minutes"]["total"] > 0
