"""Export, quantize, compile, profile and invoke ML models on edge devices from Apache Airflow."""

# Provider discovery imports this module before Airflow is configured, so it must not import Airflow.
import os

__version__ = "0.2.0"

# Official ONNX Runtime builds send telemetry unless this is set before they are imported.
os.environ.setdefault("ORT_DISABLE_TELEMETRY", "1")

# Set by every command, and so also in the Airflow of ``edgebench run``. No retry comes back for their jobs.
IN_COMMAND_VARIABLE = "EDGEBENCH_IN_COMMAND"
