"""A real MLflow store on SQLite."""

import os
import shutil
import tempfile
from pathlib import Path

os.environ["MLFLOW_DISABLE_TELEMETRY"] = "true"


class MlflowStore:
    def __init__(self, folder):
        import mlflow

        self.folder = Path(folder)
        self.uri = f"sqlite:///{self.folder}/mlflow.db"
        self.client = mlflow.MlflowClient(self.uri, self.uri)

    def experiment(self, name):
        """Made ahead, since MLflow would keep its files in the working folder."""
        return self.client.create_experiment(name, (self.folder / "artifacts" / name).as_uri())

    def register(self, name, alias, files):
        """``files`` maps names in the model's folder to paths. Returns the new version."""
        source = Path(tempfile.mkdtemp(dir=self.folder))
        (source / "MLmodel").write_text("flavors: {}\n")
        for target, path in files.items():
            (source / target).parent.mkdir(parents=True, exist_ok=True)
            shutil.copy(path, source / target)
        if not self.client.search_registered_models(f"name = '{name}'"):
            self.client.create_registered_model(name)
        version = str(self.client.create_model_version(name, source.as_uri()).version)
        self.client.set_registered_model_alias(name, alias, version)
        return version

    def runs(self, experiment):
        return self.client.search_runs([self.client.get_experiment_by_name(experiment).experiment_id])
