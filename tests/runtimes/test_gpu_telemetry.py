"""tegrastats as JetPack 7 prints it."""

import pytest

from airflow_edge_provider.runtimes.tensorrt.telemetry import parse_tegrastats

THOR_RAILS = "VDD_GPU 9000mW/8000mW{0} VDD_CPU_SOC_MSS 7000mW/6000mW{0} VIN_SYS_5V0 5000mW/5000mW{0}"


@pytest.mark.parametrize(
    ("rails", "watts"),
    [
        ("VDD_GPU_SOC 2792mW/2000mW/3000mW VDD_CPU_CV 0mW/0mW/0mW VIN_SYS_5V0 4000mW/3900mW/4100mW", 6.792),
        ("VDD_IN 6000mW/5000mW/7000mW VDD_SOC 2000mW/2000mW/2000mW", 6),
        (THOR_RAILS.format("") + " VIN 30000mW/15000mW", 30),
        (THOR_RAILS.format("/9999mW") + " VIN 30000mW/15000mW/40000mW", 30),
        (THOR_RAILS.format(""), None),
    ],
)
def test_power_is_the_present_value_of_the_total(rails, watts):
    line = f"RAM 999/62841MB CPU [0%@729,off] GR3D_FREQ @[314,314,314] gpu@39.5C/41C {rails}\n"
    (sample,) = parse_tegrastats(line)
    assert sample[:4] == (None, 314, 39.5, watts)
