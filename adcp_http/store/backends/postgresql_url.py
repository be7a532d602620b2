"""Turns a URL written for libpq, as providers give them out, into what asyncpg takes."""

import ssl
from urllib.parse import unquote

from adcp_http.store.backends.urls import ServerUrl

_NO_EFFECT = {
    # The store tests its connections, and gives up on them, sooner than TCP would.
    *("keepalives", "keepalives_idle", "keepalives_interval", "keepalives_count"),
    "tcp_user_timeout",
    "client_encoding",  # Keys are ASCII, and values are bytes.
    "load_balance_hosts",  # Only one host is the primary.
    "sslcompression",  # No server has offered it since PostgreSQL 14.
}
_ONLY = {
    "channel_binding": ("disable", "prefer"),
    "gssdelegation": ("0",),
    "gssencmode": ("disable", "prefer"),
    "max_protocol_version": ("3.0", "3.2", "latest"),
    "min_protocol_version": ("3.0",),
    "replication": ("0", "false", "no", "off"),
    "sslcertmode": ("allow",),
    "sslsni": ("1",),
}
"""Parameters that asyncpg lacks, and the values that describe what it does anyway."""
_INSTEAD = {
    "hostaddr": "write the address as the host",
    "requiressl": "write sslmode=require",
    "require_auth": "write sslmode=verify-full to be sure of the server",
    "servicefile": "set PGSERVICEFILE",
    "sslcrldir": "name a file with sslcrl",
    **dict.fromkeys(("requirepeer", "sslkeylogfile"), "remove it"),
    **dict.fromkeys(
        ("oauth_issuer", "oauth_client_id", "oauth_client_secret", "oauth_scope"), "give a password"
    ),
    **dict.fromkeys(("scram_client_key", "scram_server_key"), "give a password"),
}
_CHOICES = {
    "sslmode": ("disable", "allow", "prefer", "require", "verify-ca", "verify-full"),
    "target_session_attrs": ("primary", "read-write", "any"),
}


class PostgresqlUrl(ServerUrl):
    def __init__(self, url: str, vetted: list[str]) -> None:
        super().__init__(url, vetted)
        given = self.parameters
        self.verifies_instead_of_binding = given.get("channel_binding") == "require"
        if self.verifies_instead_of_binding:
            del given["channel_binding"]
        if given.get("ssl") in ("true", "require"):
            given.setdefault("sslmode", "require")
            del given["ssl"]
        if name := given.pop("fallback_application_name", None):
            given.setdefault("application_name", name)
        self._refuse_unsupported()
        self._refuse_repeated()
        self.connect_timeout = self._connect_timeout()
        self.tls = self._tls()

        login, at, hosts = self.parts.netloc.rpartition("@")
        if "," in hosts + given.get("host", ""):
            given.setdefault("target_session_attrs", "primary")
        self.for_each_host = [self.for_driver(login + at + host) for host in hosts.split(",")]

    def _refuse_unsupported(self) -> None:
        for name, value in list(self.parameters.items()):
            if name in _INSTEAD:
                raise self.bad(f"{name} is not supported: {_INSTEAD[name]}")
            if (allowed := (_ONLY | _CHOICES).get(name)) and value not in allowed:
                raise self.bad(f"{name} can only be {' or '.join(allowed)}: change or remove it")
            if name in _NO_EFFECT or name in _ONLY:
                del self.parameters[name]

    def _refuse_repeated(self) -> None:
        """libpq would take the parameter and asyncpg the other, so they reach different stores."""
        parts = self.parts
        host, database = parts.netloc.rpartition("@")[2], parts.path[1:]
        written = {"host": host, "port": host, "dbname": database, "database": database}
        written |= {"user": parts.username or "", "password": parts.password or ""}
        for name, value in written.items():
            if value and self.parameters.get(name, unquote(value)) != unquote(value):
                raise self.bad(f"move {name} to its place in postgresql://user:…@host:port/dbname")

    def _connect_timeout(self) -> int | None:
        try:
            return max(int(self.parameters.pop("connect_timeout", 0)), 0) or None
        except ValueError:
            raise self.bad("connect_timeout is a whole number of seconds") from None

    def _tls(self) -> ssl.SSLContext | None:
        """A context that trusts the system's authorities, if asked. asyncpg makes any other.

        asyncpg has no channel binding. A verified certificate stops the same attack.
        """
        given = self.parameters
        if self.verifies_instead_of_binding:
            if given.get("sslmode") == "disable":
                raise self.bad("channel_binding=require needs TLS: remove sslmode=disable")
            if given.get("sslmode") not in ("verify-ca", "verify-full"):
                given["sslmode"] = "verify-full"
                given.setdefault("sslrootcert", "system")
        if uses_system := given.get("sslrootcert") == "system":
            del given["sslrootcert"]
        self.require_files("sslrootcert", "sslcert", "sslkey", "sslcrl")
        if not uses_system:
            return None
        if given.get("sslmode", "verify-full") != "verify-full":
            raise self.bad("sslrootcert=system needs sslmode=verify-full")
        context = ssl.create_default_context()
        context.set_alpn_protocols(["postgresql"])
        try:
            if certificate := given.get("sslcert"):
                password = given.get("sslpassword", "")
                context.load_cert_chain(certificate, given.get("sslkey"), password)
            if revoked := given.get("sslcrl"):
                context.load_verify_locations(revoked)
                context.verify_flags |= ssl.VERIFY_CRL_CHECK_CHAIN
            if version := given.get("ssl_min_protocol_version"):
                context.minimum_version = ssl.TLSVersion[version.replace(".", "_")]
            if version := given.get("ssl_max_protocol_version"):
                context.maximum_version = ssl.TLSVersion[version.replace(".", "_")]
        except (OSError, KeyError) as error:
            raise self.bad(f"check its ssl parameters: {error}") from None
        return context
