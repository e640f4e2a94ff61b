"""The model builder takes seconds to start, so tests share its builds, each in a copy of one store."""

import shutil
from pathlib import Path
from types import SimpleNamespace

import pytest

from airflow_edge_provider.steps.genai import builder
from airflow_edge_provider.steps.genai.step import GenaiStep
from airflow_edge_provider.store import Store
from tests.support.cells import run_step
from tests.support.language_models import checkpoint, text_file

_built = []


def _with_code(folder, layers):
    """A checkpoint whose own code leaves a mark when it runs."""
    checkpoint(folder, layers, auto_map={"AutoConfig": "own_code.LlamaConfig"})
    mark = folder.with_name(f"code of {layers} ran")
    (folder / "own_code.py").write_text(
        f"from transformers import LlamaConfig\nopen({str(mark)!r}, 'w').close()"
    )
    return folder, mark


def build_models(root):
    store, text = Store(str(root / "store")), text_file(root / "text.txt")
    source, mark = _with_code(root / "tiny-0.1", layers=1)
    deeper_source, trusted_mark = _with_code(root / "deeper", layers=2)
    plain_folder, tune = root / "plain", builder.tune

    def keep_and_tune(fp32, int4, texts):
        if not plain_folder.exists():
            shutil.copytree(int4, plain_folder)
        tune(fp32, int4, texts)

    with pytest.MonkeyPatch.context() as patch:
        patch.setattr(builder, "tune", keep_and_tune)
        patch.setenv("EDGEBENCH_WORK_DIR", str(root / "work"))
        patch.setenv("HF_MODULES_CACHE", str(root / "modules"))
        int4 = run_step(GenaiStep.of(model=source, validation=text), store)
        deeper = run_step(GenaiStep.of(model=deeper_source, validation=text, trust_remote_code=True), store)
    fp32 = store.find(int4.parents[0])
    return SimpleNamespace(
        root=root,
        text=text,
        source=source,
        fp32=fp32,
        int4=int4,
        deeper=deeper,
        folder=Path(int4.uri).parent,
        plain_folder=plain_folder,  # as the builder rounded it
        fp32_folder=Path(fp32.uri).parent,
        code_ran=(mark.exists(), trusted_mark.exists()),
    )


@pytest.fixture
def tiny(tmp_path, tmp_path_factory):
    if not _built:  # not a session fixture, which each importing module would get anew
        _built.append(build_models(tmp_path_factory.mktemp("genai")))
    shutil.copytree(_built[0].root / "store", tmp_path / "store", dirs_exist_ok=True)
    return _built[0]
