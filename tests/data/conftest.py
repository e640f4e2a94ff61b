import numpy as np
import pytest
from PIL import Image

from airflow_edge_provider.data.axes import hints_for
from airflow_edge_provider.data.load import load_dataset
from airflow_edge_provider.data.options import DataOptions
from airflow_edge_provider.data.quantized import real_specs
from airflow_edge_provider.engine.workspace import Labels, Workspace
from airflow_edge_provider.records import ModelFacts, TensorSpec


def _specs(tensors):
    typed = {
        name: shape if isinstance(shape, tuple) else ("float32", shape) for name, shape in tensors.items()
    }
    return [TensorSpec(name=name, dtype=dtype, shape=shape) for name, (dtype, shape) in typed.items()]


@pytest.fixture
def load(store, tmp_path_factory):
    """Data as one step would load it. A tensor is a shape, or (type, shape)."""

    def load(
        source, inputs=None, outputs=None, *, use="validation", shapes=None, details=None, run=None, **options
    ):
        model = ModelFacts(
            precision="fp32",
            input_specs=_specs(inputs or {"image": ["N", 3, 8, 8]}),
            output_specs=_specs(outputs or {"logits": ["N", 3]}),
            details=details or {},
        )
        work = Workspace(store, tmp_path_factory.mktemp("step"), Labels(run_id=run))
        options = DataOptions(**options)
        return load_dataset(
            work,
            str(source),
            real_specs(model.input_specs, model.details),
            options=options,
            use=use,
            shapes=shapes,
            hints=hints_for(model),
        )

    return load


@pytest.fixture
def pictures(tmp_path):
    """``pictures("cat/1.png", ...)``: a folder of these, each of a colour of its own."""

    def write(*files, size=(8, 8), folder="photos"):
        for number, file in enumerate(files):
            path = tmp_path / folder / file
            path.parent.mkdir(parents=True, exist_ok=True)
            colour = np.random.default_rng([number, *folder.encode()]).integers(0, 256, 3)
            Image.new("RGB", size, tuple(colour.tolist())).save(path, None if path.suffix else "PNG")
        return tmp_path / folder

    return write
