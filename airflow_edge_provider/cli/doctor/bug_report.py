"""The file that ``doctor --try`` writes. People post it in public, so it holds no secret."""

from __future__ import annotations

import json
import os
import platform
import re
import tempfile
from collections.abc import Mapping
from datetime import date
from importlib import metadata
from pathlib import Path
from typing import Any

from airflow_edge_provider import __version__
from airflow_edge_provider.errors import InputError
from airflow_edge_provider.urls import map_leaves, redact

_PACKAGES = ("apache-airflow", "ai-edge-litert", "asyncssh", "boto3", "numpy", "onnx", "onnxruntime")
_SECRET_NAME = r"(?:TOKEN|SECRET|PASSWORD|PASSWD|PASSPHRASE|CREDENTIALS?|KEY|AIRFLOW_CONN)(?![A-Z])"
_SECRET_WORD = r"(?i:password|passphrase|secret|api_token|authorization)"
# What a tool may print of a machine whose secrets we do not know. The group stays, and the rest is hidden.
_SECRETS = (
    re.compile(r"(-----BEGIN [A-Z ]*PRIVATE KEY-----).*?(?:-----END|\Z)", re.DOTALL),
    re.compile(rf"""((?:{_SECRET_NAME}\w{{0,80}}|{_SECRET_WORD})["']?[ \t]*[=:]).+"""),
    re.compile(r"(arn:aws:[\w-]+:[\w-]*:)\d{12}"),  # an AWS account
)
_SHORTEST_SECRET = 8  # a shorter value, such as 1 or true, is a switch


def create_report() -> Path:
    """An empty file in the current folder. It is made first, so that no paid run ends without one."""
    try:
        handle, name = tempfile.mkstemp(".txt", f"edgebench-doctor-{date.today()}-", ".")
    except OSError as error:
        remedy = "run the command in a folder that you can write to"
        raise InputError(f"cannot write the bug report here: {error.strerror}", remedy) from error
    os.close(handle)
    return Path(name)


def write_report(path: Path, findings: Mapping[str, object], logs: Mapping[str, str]) -> None:
    worker = {"airflow-edge-provider": __version__, "python": platform.python_version()}
    worker["os"] = platform.platform()
    worker |= {name: found.version for name in _PACKAGES for found in metadata.distributions(name=name)}
    sections = {
        title: json.dumps(map_leaves(value, _hide_secrets), indent=2, ensure_ascii=False)
        for title, value in {"worker": worker, **findings}.items()
    }
    sections |= {title: _hide_secrets(text).rstrip() for title, text in logs.items()}
    text = "".join(f"===== {title} =====\n{body}\n\n" for title, body in sections.items())
    path.write_text(text, encoding="utf-8", errors="replace")


def _hide_secrets(text: Any) -> Any:
    if not isinstance(text, str):
        return text
    own = (value for name, value in os.environ.items() if re.search(_SECRET_NAME, name.upper()))
    for value in sorted(own, key=len, reverse=True):
        if len(value) >= _SHORTEST_SECRET:
            text = text.replace(value, "***")
    text = redact(text)
    for pattern in _SECRETS:
        text = pattern.sub(r"\1***", text)
    return text
