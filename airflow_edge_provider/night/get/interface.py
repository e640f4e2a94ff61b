"""What it takes to use a stored model, for its manifest."""

from __future__ import annotations

from collections.abc import Sequence
from typing import Any

from airflow_edge_provider.records import Artifact, Interface, Invocation


def known_interface(chain: Sequence[Artifact], checks: Sequence[Invocation]) -> Interface:
    """``chain`` runs from the source to the file, and ``checks`` from the oldest to the newest.

    A night's settings count first, then a build's options, then what a check on real data found, and last
    the file's metadata.
    """
    artifact = chain[-1]
    found: list[dict[str, Any]] = [
        {"preprocess": artifact.details.get("tokenizer"), "classes": artifact.details.get("class_names")}
    ]
    for accuracy in (artifact.accuracy, *(check.accuracy for check in checks)):
        if meaning := accuracy and accuracy.meaning:
            found.append({"model_task": meaning.model_task, "decode": meaning.head or meaning.decode})
    found += [{"preprocess": check.settings.get("preprocess")} for check in checks]
    found += [_of_options(built.build.get("options", {})) for built in chain]
    found += [check.conditions.interface.model_dump() for check in checks if check.conditions]
    return Interface(**{key: value for known in found for key, value in known.items() if value})


def _of_options(options: dict[str, Any]) -> dict[str, Any]:
    known = {key: options.get(key) for key in Interface.model_fields}
    # A path to a file of names is of no use to whoever gets the model.
    return known if isinstance(known["classes"], list) else known | {"classes": None}
