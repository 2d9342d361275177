"""Takes apart the URL that `init_process_group` is given, and the addresses and ports in it."""

from __future__ import annotations

import contextlib
import os
import sys
from dataclasses import dataclass
from pathlib import Path
from urllib.parse import urlsplit


@dataclass(frozen=True)
class InitMethod:
    """The parts of an init method. A part that it lacks is ""."""

    scheme: str
    """In lower case, as torch reads it. It knows env, tcp and file."""
    address: str = ""
    """All between the scheme and the query."""
    query: str = ""
    """With its question mark."""

    @classmethod
    def parse(cls, url: str | None) -> InitMethod:
        """Read any text, without raising. None and "" are torch's default, env://."""
        head, mark, query = (url or "env://").partition("?")
        scheme, separator, address = head.partition("://")
        return cls(scheme.lower(), address, mark + query) if separator else cls("", head, mark + query)

    @property
    def host(self) -> str:
        """The host of a tcp:// URL."""
        return split_endpoint(self.address)[0] if self.scheme == "tcp" else ""

    @property
    def port(self) -> str:
        """The port of a tcp:// URL as it is written, which may be no number."""
        return split_endpoint(self.address)[1] if self.scheme == "tcp" else ""

    @property
    def path(self) -> str:
        """The file that torch opens for a file:// URL."""
        with contextlib.suppress(ValueError, OSError):
            return file_path(str(self)) if self.scheme == "file" else ""
        return ""

    def __str__(self) -> str:
        return f"{self.scheme}://{self.address}{self.query}" if self.scheme else f"{self.address}{self.query}"


def whole_number(text: str | None) -> int | None:
    """The number in a text as `int` reads it, which is how torch does, or None."""
    try:
        return int(text or "")
    except ValueError:
        return None


def port_number(text: str) -> int | None:
    """The number in a text if it is from 1 to 65535, or None."""
    number = whole_number(text)
    return number if number is not None and 0 < number < 65536 else None


def split_endpoint(endpoint: str) -> tuple[str, str]:
    """The host and the port, or "", of HOST, HOST:PORT or [IPV6]:PORT, as it may stand in a URL.

    torch ignores any USER:PASSWORD@ before it.
    """
    endpoint = endpoint.partition("?")[0].rpartition("@")[2].rstrip("/")
    host, colon, port = endpoint.rpartition(":")
    if not colon or "]" in port or (":" in host and not host.endswith("]")):
        host, port = endpoint, ""
    return host.strip("[]"), port


def join_endpoint(host: str, port: int | str) -> str:
    """HOST:PORT, with an IPv6 address in brackets."""
    return f"[{host}]:{port}" if ":" in host else f"{host}:{port}"


def file_path(url: str) -> str:
    """The file that torch opens for a file:// URL."""
    parts = urlsplit(url)
    if sys.platform == "win32":
        from urllib.request import url2pathname

        return url2pathname(parts.netloc + parts.path)
    return parts.path


def file_url(path: str) -> str:
    """The file:// URL of a path. torch decodes %20 and the like on Windows only."""
    return Path(os.path.abspath(path)).as_uri() if sys.platform == "win32" else f"file://{os.path.abspath(path)}"
