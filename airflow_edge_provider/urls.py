"""Paths, URLs and their secrets. It imports only the standard library, so a DAG file may use it."""

from __future__ import annotations

import re
from collections.abc import Callable
from pathlib import Path
from typing import Any

_SCHEME = r"[A-Za-z][A-Za-z0-9+]{0,20}://"
# A URL in a sentence ends at white space. One that is the whole text may have spaces before its query.
_IN_TEXT = re.compile(rf"\A{_SCHEME}[^?\n]*\?\S+\Z|{_SCHEME}\S*[^\s.,:;)\]}}>'\"`]")
_CHAIN = re.compile(rf"::(?={_SCHEME})")  # as in fsspec's zip://model.onnx::https://host/models.zip
_HOST_AND_PORT = re.compile(r"(\[[^\]]*\]|[^:]*)(:\d*)?")
_REGION = re.compile(r"[^?]*\?region=[\w-]+(#[\w/-]*)?")  # links to the AWS console need this query

# A device's URL as someone may write it, without ssh://. MLflow's models:/net@best only looks like one.
_BARE_LOGIN = re.compile(
    r"(?!models:/)[\w.@\\-]+:(?!//|\s).*@.+"  # user:password@host
    r"|([\w.@\\-]+@)?[\w.-]+(:\d+)?/?\?\w+=.*",  # user@host?password=...
    re.DOTALL,
)


def is_url(location: str) -> bool:
    return "://" in location and not location.startswith("file://")


def local_path(location: str) -> Path:
    return Path(location.removeprefix("file://")).expanduser().absolute()


def without_secrets(url: str) -> str:
    """A URL without its password and its query, where a presigned URL keeps its signature.

    Anything that is not a URL comes back unchanged.
    """
    return "::".join(map(_clean, _CHAIN.split(url)))


def redact(value: Any) -> Any:
    """Text, or lists and dicts that hold text, with ``without_secrets`` applied to every URL in it."""
    return map_leaves(value, _redact_text)


def redact_argument(value: Any) -> Any:
    """Also takes the secrets out of ``user:password@host``. For showing a value, since it may be no login."""

    def clean(leaf: Any) -> Any:
        if isinstance(leaf, str) and _BARE_LOGIN.fullmatch(leaf.strip()):
            return without_secrets(f"ssh://{leaf}").removeprefix("ssh://")
        return _redact_text(leaf)

    return map_leaves(value, clean)


def map_leaves(value: Any, change: Callable[[Any], Any]) -> Any:
    """A copy of nested lists, tuples, sets and dicts, with everything else in them changed."""
    if isinstance(value, dict):
        return {key: map_leaves(item, change) for key, item in value.items()}
    if type(value) in (list, tuple, set, frozenset):
        return type(value)(map_leaves(item, change) for item in value)
    return change(value)


def _redact_text(leaf: Any) -> Any:
    if isinstance(leaf, str) and "://" in leaf:
        return _IN_TEXT.sub(lambda url: without_secrets(url.group()), leaf)
    return leaf


def _clean(url: str) -> str:
    scheme, _, rest = url.partition("://")
    if not rest or scheme == "file":
        return url
    # A device's URL has no path, so only its first option can end the login.
    authority = re.split(r"\?\w+=" if scheme == "ssh" else r"[/?#]", rest, maxsplit=1)[0]
    end = authority.rfind("@")
    if (
        end < 0
        and not _HOST_AND_PORT.fullmatch(authority)
        and (found := re.search(r"@[^@/?]*([/?]|$)", rest))
    ):
        end = found.start()  # a password with an unescaped / ? or #
    user, colon, _ = rest[: max(end, 0)].partition(":")
    # A lone name is a token in a web URL. Elsewhere it is a user, a container or a connection's id.
    public = scheme == "ssh" or not (colon or scheme.lower().startswith("http"))
    login = f"{user}@" if user and public else ""
    place = rest[end + 1 :]
    return f"{scheme}://{login}{place if _REGION.fullmatch(place) else place.partition('?')[0]}"
