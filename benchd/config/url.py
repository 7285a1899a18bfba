"""URLs as people paste them."""

import os
import re
from urllib.parse import quote, unquote, urlsplit

from msgspec import Struct

from benchd.core.errors import UserError

MAX_URL_CHARS, MAX_HOST_CHARS = 8192, 253
_DEFAULT_PORTS = {"http": 80, "https": 443, "grpc": 8001, "grpcs": 443}
_FILE_SUFFIXES = (".yaml", ".yml", ".json", ".jsonl", ".csv", ".gz")
_API_SUFFIX = re.compile(r"/v1(/chat/completions|/completions|/models)?$")


class Address(Struct, frozen=True):
    """A URL without its credentials. Its text leaves out the query too, which may hold a key."""

    scheme: str
    host: str
    port: int
    path: str = ""
    query: str = ""

    @property
    def grpc(self) -> bool:
        return self.scheme.startswith("grpc")

    @property
    def secure(self) -> bool:
        return self.scheme in ("https", "grpcs")

    @property
    def authority(self) -> str:
        return f"[{self.host}]:{self.port}" if ":" in self.host else f"{self.host}:{self.port}"

    def __str__(self) -> str:
        return f"{self.scheme}://{self.authority}{self.path}"


def parse_url(url: str, page: bool = False) -> tuple[Address, tuple[str, str] | None]:
    """The address, and the user name and password in it. Errors never quote the URL.

    The URL is an API's base, which loses a trailing /v1, unless it is that of one `page`.
    """
    if len(url := url.strip()) > MAX_URL_CHARS:
        raise ValueError(f"is over the limit of {MAX_URL_CHARS:,} characters")
    try:
        parts = urlsplit(url if "://" in url else f"http://{url}")
        if len(parts.hostname or "") > MAX_HOST_CHARS:  # IDNA takes quadratic time
            raise ValueError
        port, host = parts.port, (parts.hostname or "").encode("idna").decode()
    except ValueError:
        raise ValueError(
            "has a bad host or port (in a password, write / ? # as %2F %3F %23)"
        ) from None
    if parts.scheme not in _DEFAULT_PORTS:
        raise ValueError("must start with http://, https://, grpc:// or grpcs://")
    if not re.fullmatch(r"[\w.:%-]+", host) or port == 0:
        raise ValueError("needs a host and port, as in http://host:8000")
    if "@" in parts.path + parts.query + parts.fragment:
        raise ValueError("has an @ after its host (in a password, write / ? # as %2F %3F %23)")
    path = quote(parts.path, safe="/%:")
    address = Address(
        parts.scheme,
        host,
        port or _DEFAULT_PORTS[parts.scheme],
        (path if path.strip("/") else "/metrics")
        if page
        else _API_SUFFIX.sub("", path.rstrip("/")),
        quote(parts.query, safe="=&%/:+,"),
    )
    if address.grpc and (address.path or address.query):
        raise ValueError("takes no path over gRPC; name the model with `model`")
    if parts.username is None:
        return address, None
    return address, (unquote(parts.username), unquote(parts.password or ""))


def names_a_file(argument: str | os.PathLike[str]) -> bool:
    """Whether a command's argument is a file that exists, or is written as files are."""
    if not isinstance(argument, str):
        return True
    if "://" in argument:
        return False
    if os.path.exists(argument) and not os.path.isdir(argument):
        return True
    return argument.startswith(("/", "./", "../", "~")) or (
        ":" not in argument and argument.lower().endswith(_FILE_SUFFIXES)
    )


def names_a_server(argument: str) -> bool:
    """Whether an argument that is not a file can only be a server, and not a mistyped file."""
    return bool(re.search(r"://|:\d+(/|$)|^(localhost|[\d.]+|\[.*\])$", argument))


def server_url(argument: str) -> str:
    """For an argument that must be a server. A file's name is never looked up as a host."""
    if names_a_file(argument):
        raise UserError(
            f"{argument} names a file, but a server's URL is needed here, as in http://host:8000"
        )
    return argument
