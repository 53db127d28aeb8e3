"""Picks the storage for a URL. A password goes to the connection, and is left out of the URL that all else sees."""

import os
import re
from collections.abc import Mapping
from functools import cache, partial
from importlib import import_module
from typing import Any, NamedTuple

from shardckpt.errors import UnsupportedError, UsageError
from shardckpt.storage.buckets import BucketStorage
from shardckpt.storage.fsspec_store import FsspecStorage
from shardckpt.storage.interface import Storage

# Each is the name of a module here, and of the extra that installs its library.
_CLOUDS = {"s3": "s3", "s3a": "s3", "gs": "gcs", "gcs": "gcs", "az": "azure", "abfs": "azure", "abfss": "azure"}
_URL = re.compile(r"(?P<scheme>[A-Za-z][\w+.-]*)://(?:(?P<login>[^/]*)@)?(?P<host>[^/]*)(?P<path>.*)", re.DOTALL)
_NO_SECRETS = "Pass storage_options=, or set them in the environment or in the config file of fsspec or of the cloud."
_passwords: dict[str, str] = {}  # by the start of a URL without it, so that the path in a result can be used again


class UrlWithOptions(str):
    """A URL, and the `storage_options` with which to connect to it. It shows and compares as the URL alone."""

    options: Mapping[str, Any]


def with_options(path: Any, storage_options: Mapping[str, Any] | None) -> Any:
    """Where the keys are URLs, each has the options for those that begin with it."""
    if not (storage_options and isinstance(path, str) and "://" in path):
        return path
    starts = [start for start in storage_options if "://" in start]
    matching = [start for start in starts if f"{path}/".startswith(start if start.endswith("/") else f"{start}/")]
    if starts and not matching:
        return path
    url = UrlWithOptions(path)
    url.options = storage_options[max(matching, key=len)] if starts else storage_options
    return url


class _Settings(dict[str, Any]):
    """Options as the key of a connection. They may hold dicts, which have no hash."""

    def __hash__(self) -> int:  # type: ignore[override]
        return hash(frozenset(self))


class _Url(NamedTuple):
    scheme: str
    user: str  # on Azure, the container
    password: str
    host: str
    path: str

    @property
    def start(self) -> str:
        """All before the path, without the password."""
        return f"{self.scheme}://{self.user + '@' if self.user else ''}{self.host}"


def remote_storage(url: str, given: Mapping[str, Any]) -> tuple[Storage, str]:
    """The storage, and the URL as it may be shown."""
    parts = _parsed(url)
    cloud = _CLOUDS.get(parts.scheme)
    options = {} if cloud else _options(parts.scheme, url)
    _refuse_credentials(parts, options)
    shown = parts.start + parts.path.rstrip("/")
    if cloud:
        return _bucket_storage(cloud, parts.host if parts.user else None, _Settings(given), os.getpid()), shown
    if parts.password:
        _passwords[parts.start] = parts.password
    elif parts.start in _passwords:
        options["password"] = _passwords[parts.start]
    return _fsspec_storage(_filesystem(parts.scheme), _Settings({**options, **given}), os.getpid()), shown


def _parsed(url: str) -> _Url:
    parts = _URL.fullmatch(url)
    if not parts or re.search(r"::\w+://", url):
        raise UsageError("A URL is SCHEME://HOST/PATH, and cannot be a chain with '::'.")
    scheme, login, host, path = parts["scheme"].lower(), parts["login"] or "", parts["host"], parts["path"]
    cloud = _CLOUDS.get(scheme)
    # After a colon that begins no port, a later @ may end a password with a slash in it. A bucket has no port.
    without_port = host if cloud else re.sub(r":\d{1,5}$", "", host)
    if "?" in url or ("@" in path and ":" in login + without_port):
        raise UsageError(f"A URL cannot carry options, or a password with '/' or '?'. {_NO_SECRETS}")
    user, _, password = login.partition(":")
    if cloud == "azure" and "." in host and not user:  # the account, and then the container
        user, slash, inner = path.removeprefix("/").partition("/")
        path = slash + inner
    return _Url(scheme, user, password, host, path)


def _refuse_credentials(url: _Url, options: Mapping[str, Any]) -> None:
    """All but a password that the filesystem has read from the URL into its `options`."""
    is_a_key = url.user and (_CLOUDS.get(url.scheme) in ("s3", "gcs") or url.scheme in ("http", "https"))
    if is_a_key or (url.password and url.password != options.get("password")):
        raise UsageError(f"A {url.scheme}:// URL cannot carry credentials. {_NO_SECRETS}")


def _filesystem(scheme: str) -> Any:
    try:
        import fsspec

        return fsspec.get_filesystem_class(scheme)
    except (ImportError, ValueError) as error:
        raise UnsupportedError(f"Cannot open {scheme}:// URLs ({error}). Install its fsspec package.") from error


def _options(scheme: str, url: str) -> dict[str, Any]:
    """The host, port and user, as that filesystem reads them from a URL."""
    try:
        options = _filesystem(scheme)._get_kwargs_from_urls(url)
    except ValueError:
        raise UsageError(f"The host or the port of this {scheme}:// URL is malformed.") from None
    return {name: value for name, value in options.items() if name != "url_fragment"}  # a # is a part of the path


# These are by process, since a connection does not survive a fork.
@cache
def _fsspec_storage(filesystem: Any, options: _Settings, pid: int) -> Storage:
    return FsspecStorage(filesystem, dict(options))


@cache
def _bucket_storage(cloud: str, account_host: str | None, options: _Settings, pid: int) -> Storage:
    try:
        module = import_module(f"shardckpt.storage.{cloud}")
    except ImportError as error:
        raise UnsupportedError(
            f"Cannot open this URL ({error}). Install shardckpt with its `{cloud}` extra."
        ) from error
    connect = partial(module.Connection, dict(options), *filter(None, [account_host]))
    return BucketStorage(connect, module.translate)
