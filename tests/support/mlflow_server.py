"""A real MLflow server on loopback. Artifacts go through it, as they do in a team's.

It is mlflow-skinny's, with Flask: the full package needs another version of cryptography than ours.
"""

import os
import shutil
import sys
import tempfile
from contextlib import contextmanager
from pathlib import Path

from tests.support.services import Service
from tests.support.sshd import free_port

os.environ["MLFLOW_DISABLE_TELEMETRY"] = "true"


@contextmanager
def mlflow_server(folder):
    port = free_port()
    command = [sys.executable, "-m", "mlflow", "server", "--host", "127.0.0.1", "--port", port]
    command += ["--workers", 1, "--backend-store-uri", f"sqlite:///{folder}/mlflow.db"]
    command += ["--artifacts-destination", folder / "artifacts"]
    settings = {key: value for key, value in os.environ.items() if not key.startswith("MLFLOW_")}
    settings |= {"MLFLOW_DISABLE_TELEMETRY": "true", "MLFLOW_SERVER_ENABLE_JOB_EXECUTION": "false"}
    with Service(command, folder / "mlflow.log", cwd=folder, env=settings) as server:
        server.wait_until(lambda: "Uvicorn running on" in server.log.read_text())
        yield Mlflow(f"http://127.0.0.1:{port}")


class Mlflow:
    def __init__(self, uri):
        import mlflow

        self.uri = uri
        self.client = mlflow.MlflowClient(uri, uri)

    def register(self, name, alias, files):
        """``files`` maps names in the model's folder to paths. Returns the new version."""
        run = self.client.create_run("0").info
        with tempfile.TemporaryDirectory() as folder:
            Path(folder, "MLmodel").write_text("flavors: {}\n")
            for target, path in files.items():
                Path(folder, target).parent.mkdir(parents=True, exist_ok=True)
                shutil.copy(path, Path(folder, target))
            self.client.log_artifacts(run.run_id, folder, "model")
        if not self.client.search_registered_models(f"name = '{name}'"):
            self.client.create_registered_model(name)
        version = self.client.create_model_version(name, f"{run.artifact_uri}/model", run.run_id).version
        self.client.set_registered_model_alias(name, alias, version)
        return version

    def runs(self, experiment):
        return self.client.search_runs([self.client.get_experiment_by_name(experiment).experiment_id])
