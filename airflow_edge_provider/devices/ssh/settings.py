"""How to log in to a device, from an Airflow connection's fields or from an ``ssh://`` URL."""

from __future__ import annotations

from collections.abc import Mapping
from typing import Annotated, Any, Literal
from urllib.parse import unquote, urlsplit

from pydantic import (
    BaseModel,
    BeforeValidator,
    ConfigDict,
    Field,
    NonNegativeFloat,
    PositiveFloat,
    SecretStr,
)

from airflow_edge_provider.devices.agent import AgentSettings, Names, from_text, url_options
from airflow_edge_provider.devices.base import SCHEME, Connections, device_name
from airflow_edge_provider.errors import InputError
from airflow_edge_provider.validation import validated

_ALIASES = {"private_key_passphrase": "passphrase", "ignore_hostkey_verification": "no_host_key_check"}
_FORM = "write it as ssh://user@host:port?key_file=PATH&python=PATH"

AlgorithmKind = Literal["ciphers", "macs", "kex", "keys", "pubkeys", "compression"]  # paramiko's names


class SSHSettings(BaseModel):
    model_config = ConfigDict(frozen=True, defer_build=True, hide_input_in_errors=True)

    name: str  # what records and messages call the device; never holds a secret
    host: str = Field(min_length=1)
    port: int | None = Field(None, ge=1, le=65535)
    username: str | None = None
    password: SecretStr | None = None
    key_file: str | None = None
    private_key: SecretStr | None = None
    passphrase: SecretStr | None = None
    look_for_keys: bool = True
    host_key: str | None = None
    known_hosts: str | None = None
    no_host_key_check: bool = False
    allow_host_key_change: bool = False
    ciphers: Names = []
    disabled_algorithms: Annotated[dict[AlgorithmKind, Names], BeforeValidator(from_text)] = {}
    compress: bool = False
    conn_timeout: PositiveFloat = 10
    cmd_timeout: NonNegativeFloat = 0  # for the hook's run_command; 0 is no limit
    proxy_jump: str | None = None  # [user@]host[:port], with this device's keys and known hosts
    jump: SSHSettings | None = None
    agent: AgentSettings = AgentSettings()

    @classmethod
    def of(cls, name: str, extras: Mapping[str, Any], **login: Any) -> SSHSettings:
        given = {_ALIASES.get(key, key): value for key, value in extras.items() if value not in (None, "")}
        values = {key: given[key] for key in given.keys() & _SSH_EXTRAS}
        values |= {key: value for key, value in login.items() if value not in (None, "")}
        about = f"device {name}", "correct it in the connection or URL"
        agent = validated(AgentSettings, given, *about)
        return validated(cls, {**values, "name": name, "agent": agent}, *about)

    @classmethod
    def from_connection(
        cls, conn_id: str, connections: Connections, leads_to: tuple[str, ...] = ()
    ) -> SSHSettings:
        """``leads_to`` are the connections that this one is a jump host for."""
        if conn_id in leads_to:
            raise InputError(f"the jump_conn_id extras of {leads_to[0]!r} form a loop", "remove one of them")
        connection = connections(conn_id, "ssh")
        if connection.conn_type not in ("ssh", "sftp", None, ""):
            cause = f"connection {conn_id!r} is of the type {connection.conn_type!r}"
            raise InputError(cause, "a device is a connection of the type ssh")
        extras = connection.extra_dejson
        jump_id = extras.get("jump_conn_id")
        return cls.of(
            connection.conn_id,
            extras,
            host=connection.host,
            port=connection.port,
            username=connection.login,
            password=connection.password,
            jump=cls.from_connection(jump_id, connections, (*leads_to, conn_id)) if jump_id else None,
        )

    @classmethod
    def from_url(cls, url: str) -> SSHSettings:
        try:
            parts = urlsplit(url)
            port = parts.port
        except ValueError:
            raise InputError("the device's URL has a bad host or port", _FORM) from None
        # An unescaped / ? or # in a password ends the host early, and the rest must not be shown.
        if parts.path.strip("/") or parts.fragment or "@" in parts.query.partition("=")[0]:
            raise InputError("the device's URL has text after its host", f"{_FORM}, and %-encode a password")
        extras = url_options(parts.query, _SSH_EXTRAS | AgentSettings.model_fields.keys() | _ALIASES.keys())
        if not parts.hostname:
            raise InputError("the device's URL names no host", _FORM)
        return cls.of(
            device_name(url),
            extras,
            host=parts.hostname,
            port=port,
            username=unquote(parts.username or ""),
            password=unquote(parts.password or ""),
        )

    @property
    def has_secret(self) -> bool:
        jump = self.jump_host()
        return bool(self.password or self.private_key or self.passphrase or (jump and jump.has_secret))

    def jump_host(self) -> SSHSettings | None:
        if self.jump or not self.proxy_jump:
            return self.jump
        return self.last_hop(self.proxy_jump, ("key_file", "private_key", "passphrase", "known_hosts"))

    def last_hop(self, hops: str, shared: tuple[str, ...] = ()) -> SSHSettings:
        """The last of some jump hosts, reached through the others. It takes over the ``shared`` settings."""
        *earlier, last = hops.split(",")
        hop = SSHSettings.from_url(SCHEME + last.strip().removeprefix(SCHEME))
        inherited = {
            key: getattr(self, key) for key in (*shared, "conn_timeout") if key not in hop.model_fields_set
        }
        return hop.model_copy(update={**inherited, "proxy_jump": ",".join(earlier) or None})


_NOT_EXTRAS = {"name", "host", "port", "username", "password", "jump", "agent"}
_SSH_EXTRAS = SSHSettings.model_fields.keys() - _NOT_EXTRAS
