"""Picks the AdCP release that answers a request."""

import logging
import re
from collections.abc import Sequence
from functools import lru_cache

from adcp_http.core.errors import AdcpError
from adcp_http.core.protocol.schemas import RELEASES
from adcp_http.json import Json
from adcp_http.settings import ConfigError

log = logging.getLogger(__name__)

MAJOR = 3

_PIN = re.compile(r"(0|[1-9][0-9]{0,8})\.(0|[1-9][0-9]{0,8})(-[a-zA-Z0-9][a-zA-Z0-9.-]{0,40})?")


def release_of(version: str) -> str:
    """The release whose schemas a version uses: "3.2" for "3.2-beta.5" or "3.2.7"."""
    return ".".join(version.partition("-")[0].split(".")[:2])


def _report_prerelease(pin: str) -> None:
    log.warning("A buyer's AdCP %s was refused. To serve it, set MCP_PRERELEASES=%s", pin, pin)


class Versions:
    def __init__(
        self,
        highest: str,
        prereleases: Sequence[str] = (),
        schema_error_code: str = "VALIDATION_ERROR",
    ) -> None:
        self._schema_error_code = schema_error_code
        if release_of(highest) not in RELEASES:
            raise ConfigError(f"Bad adcp_version {highest!r}: use one of {', '.join(RELEASES)}")
        self.releases = RELEASES[: RELEASES.index(release_of(highest)) + 1]
        self.highest = self.releases[-1]
        for pin in prereleases:
            if "-" not in pin or not _PIN.fullmatch(pin) or release_of(pin) not in self.releases:
                raise ConfigError(
                    f"Bad MCP_PRERELEASES entry {pin!r}: use a served release "
                    f"with a suffix, such as {self.highest}-beta.1"
                )
        self.supported = (*self.releases, *prereleases)
        self._newest_first = self.releases[::-1]
        self._report_prerelease = lru_cache(maxsize=64)(_report_prerelease)  # once for each

    def candidates(self, request: Json) -> Sequence[str]:
        """The versions that may answer, best first. Only an unpinned request has several."""
        pin, major = request.get("adcp_version"), request.get("adcp_major_version")
        if major is not None and major != MAJOR and type(major) is int:
            raise self.unsupported(f"AdCP major version {major} is not served")
        if pin is None:
            # A major version alone is all that a 3.0 client can send, and such a client would
            # misread a newer reply, so the oldest release that accepts the request answers it.
            return self._newest_first if major is None else self.releases
        if pin in self.supported:
            return (pin,)
        parts = _PIN.fullmatch(pin) if isinstance(pin, str) else None
        if parts is None:
            message = f'adcp_version must be MAJOR.MINOR as a string, such as "{self.highest}"'
            raise AdcpError(self._schema_error_code, message, field="adcp_version")
        if parts[3] and release_of(pin) in self.releases:
            self._report_prerelease(pin)
        if int(parts[1]) != MAJOR or parts[3]:
            raise self.unsupported(f"AdCP {pin} is not served")
        return (self.highest,)

    def unsupported(self, problem: str) -> AdcpError:
        return AdcpError(
            "VERSION_UNSUPPORTED",
            f"{problem}: send adcp_version as one of {', '.join(self.supported)}",
            details={"supported_versions": list(self.supported), "supported_majors": [MAJOR]},
        )
