"""Where a language model comes from: a folder, or one commit of a Hugging Face repository."""

from __future__ import annotations

import logging
import re
from dataclasses import dataclass
from pathlib import Path

from airflow_edge_provider.data.hub import hub_errors
from airflow_edge_provider.data.options import is_hub_id
from airflow_edge_provider.engine.workspace import Workspace, cache_key
from airflow_edge_provider.errors import InputError, require
from airflow_edge_provider.runtimes.catalog import GENAI
from airflow_edge_provider.runtimes.genai.folder import own_files
from airflow_edge_provider.steps.artifacts import folder_name
from airflow_edge_provider.steps.genai.options import GenaiOptions

log = logging.getLogger(__name__)

_COMMIT = re.compile(r"[0-9a-f]{40}")
# No pickles, and no other formats of the same weights.
_CHECKPOINT_FILES = ["*.json", "*.safetensors", "*.txt", "*.model", "*.tiktoken", "*.jinja"]


@dataclass(frozen=True)
class FolderSource:
    name: str
    folder: Path
    revision = None

    def identity(self, work: Workspace) -> str:
        return cache_key({name: work.hash(self.folder / name) for name in own_files(self.folder)})

    def is_ready(self) -> bool:
        return (self.folder / GENAI.file_name).is_file()

    def fetch(self) -> Path:
        return self.folder


@dataclass(frozen=True)
class HubSource:
    name: str
    repository: str
    revision: str  # a commit
    with_code: bool

    def identity(self, work: Workspace) -> str:
        return f"{self.repository}@{self.revision}"

    def is_ready(self) -> bool:
        return (self._download(["*config.json"]) / GENAI.file_name).is_file()

    def fetch(self) -> Path:
        log.info("fetching %s at %s", self.repository, self.revision)
        if self.is_ready():
            return self._download(None)
        return self._download([*_CHECKPOINT_FILES, *(["*.py"] if self.with_code else [])])

    def _download(self, patterns: list[str] | None) -> Path:
        hub = require("huggingface_hub", "genai")
        require("huggingface_hub.utils", "genai").disable_progress_bars()  # they would litter a task's log
        with hub_errors(self.repository, self.repository):
            return Path(
                hub.snapshot_download(
                    self.repository, revision=self.revision, allow_patterns=patterns, ignore_patterns=["*/*"]
                )
            )


def identify(work: Workspace, options: GenaiOptions) -> FolderSource | HubSource:
    """A folder wins over an id of the same spelling."""
    given = options.model
    if "/" in given and is_hub_id(given):
        commit = _commit(given, options.revision)
        return HubSource(given.partition("/")[2], given, commit, options.trust_remote_code)
    folder = work.localize(given)
    if not any((folder / name).is_file() for name in ("config.json", GENAI.file_name)):
        raise InputError(
            f"{given} is not a folder with a config.json or a {GENAI.file_name}",
            "give a language model's Hugging Face id or folder; in a fleet, list each device's models",
        )
    if options.revision:
        raise InputError(f"revision is for a Hugging Face id, but {given} is a folder", "leave it out")
    return FolderSource(folder_name(given), folder)


def text_model(checkpoint: Path) -> Path:
    """The builder also takes Whisper, whose decoder cannot be run on text alone."""
    config = checkpoint / "config.json"
    if config.is_file() and re.search(rb'"model_type":\s*"whisper"', config.read_bytes()):
        raise InputError(
            "Whisper's decoder needs audio, and only language models of text can be built",
            "export the model's id, which gives its encoder; for a word error rate, use a CTC model",
        )
    return checkpoint


def _commit(repository: str, revision: str | None) -> str:
    """Asked of the Hub itself: a download would quietly fall back to whatever this machine has cached."""
    if revision and _COMMIT.fullmatch(revision):
        return revision
    hub = require("huggingface_hub", "genai")
    with hub_errors(repository, f"the commit of {repository} at {revision or 'main'}"):
        return hub.model_info(repository, revision=revision).sha
