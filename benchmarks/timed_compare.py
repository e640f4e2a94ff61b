"""Times comparisons with the checkout that it is started in: this one, or the release's.

Each line of input holds a store, a device and the comparison's options. Each line of output is its trial.
"""

import json
import sys
import time

from airflow_edge_provider.records import Profile
from airflow_edge_provider.store import Store
from tests.support.cells import run_step

try:
    from airflow_edge_provider.steps.measure.profile import CompareStep
except ImportError:  # where the release has it
    from airflow_edge_provider.steps.measure.profile import CompareStep

for line in sys.stdin:
    folder, device, options = json.loads(line)
    store, started = Store(folder), time.monotonic()
    result = run_step(CompareStep.of(**options), store, device)
    trial = {"seconds": time.monotonic() - started}
    trial |= result.model_dump(include={"verdict", "ratio", "ci95", "tail", "baseline_ms", "candidate_ms"})
    profiles = [
        store.get(side, Profile) for side in (result.baseline_profile_id, result.candidate_profile_id)
    ]
    trial["samples"] = [json.loads(store.files.read(side.files["samples"]))["processes"] for side in profiles]
    print(json.dumps(trial), flush=True)
