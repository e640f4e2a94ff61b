"""Keep the passwords and signatures in an operator's URLs out of Airflow's database and logs."""

from __future__ import annotations

import inspect
from collections.abc import Mapping
from typing import Any

from airflow.sdk import BaseOperator
from airflow.sdk.log import mask_secret

from airflow_edge_provider.urls import map_leaves, redact_argument

# Airflow itself reads these from the serialized DAG, so they stay as they are.
_AIRFLOW_ARGUMENTS = inspect.signature(BaseOperator.__init__).parameters.keys()


class Hidden:
    """Text with a secret, until its task starts. The serialized DAG gets it without the secret."""

    def __init__(self, value: str) -> None:
        self.value = value

    def __repr__(self) -> str:
        return str(redact_argument(self.value))


def _leaves(value: Any) -> list[Any]:
    found: list[Any] = []
    map_leaves(value, found.append)
    return found


def _secret_texts(value: Any) -> list[str]:
    return [leaf for leaf in _leaves(value) if isinstance(leaf, str) and redact_argument(leaf) != leaf]


def hide(value: Any) -> Any:
    """Only the texts are wrapped, so Airflow still finds the tasks' outputs that lie beside them."""
    if not (secrets := _secret_texts(value)):
        return value
    return map_leaves(value, lambda leaf: Hidden(leaf) if isinstance(leaf, str) and leaf in secrets else leaf)


def has_hidden(value: Any) -> bool:
    return any(isinstance(leaf, Hidden) for leaf in _leaves(value))


def reveal(value: Any) -> Any:
    return map_leaves(value, lambda leaf: leaf.value if isinstance(leaf, Hidden) else leaf)


def mask_secrets(value: Any) -> None:
    """Have Airflow mask them in the rendered fields and the log. A URL's host and path stay readable."""
    for text in _secret_texts(value):
        clean = redact_argument(text)
        place = clean.split("://", 1)[-1].rpartition("@")[2] or text
        # The host's name may also be the user's, or a part of the password.
        login, _, query = text.partition(f"@{place}" if f"@{place}" in text else place)
        for secret in (login, query):
            if secret not in clean:
                mask_secret(secret)


def hide_arguments(arguments: Mapping[str, Any]) -> dict[str, Any]:
    """Of a mapped task, Airflow serializes every argument, and not only the templated ones."""
    return {name: value if name in _AIRFLOW_ARGUMENTS else hide(value) for name, value in arguments.items()}


class HidingPartial:
    """Airflow serializes the values that a task is mapped over before any operator exists."""

    def __init__(self, partial: Any) -> None:
        self._partial = partial

    def __getattr__(self, name: str) -> Any:
        return getattr(object.__getattribute__(self, "_partial"), name)

    def expand(self, **mapped_kwargs: Any) -> Any:
        for name in mapped_kwargs.keys() - _AIRFLOW_ARGUMENTS:
            values = mapped_kwargs[name]
            if isinstance(values, list | tuple):
                mapped_kwargs[name] = list(map(hide, values))
            elif isinstance(values, dict):
                mapped_kwargs[name] = {key: hide(value) for key, value in values.items()}
        return self._partial.expand(**mapped_kwargs)

    def expand_kwargs(self, kwargs: Any, *, strict: bool = True) -> Any:
        if isinstance(kwargs, list | tuple):
            kwargs = [hide_arguments(item) if isinstance(item, Mapping) else item for item in kwargs]
        return self._partial.expand_kwargs(kwargs, strict=strict)
