"""What records call a device."""

from __future__ import annotations

from urllib.parse import urlsplit

LOCAL = "local"
SCHEME = "ssh://"


def device_name(address: str) -> str:
    """A connection's id as it is; a URL without its password and its options."""
    if not address.startswith(SCHEME):
        return address
    login, _, host = urlsplit(address).netloc.rpartition("@")
    user = login.partition(":")[0]
    return f"{SCHEME}{user}@{host}" if user else f"{SCHEME}{host}"
