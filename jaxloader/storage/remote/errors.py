"""The ways in which a request can fail, and which of them are worth retrying."""

import email.utils
import os
import re
import time
from collections.abc import Mapping

from jaxloader.storage.atomic_write import DISK_FULL
from jaxloader.storage.redaction import redact_message, redact_url

_PUBLIC_TYPES = (
    FileNotFoundError,
    PermissionError,
    TimeoutError,
    ConnectionError,
    OSError,
    ImportError,
    TypeError,
    ValueError,
)


class RequestRejectedError(OSError):
    """The server rejected a request, and would reject it again."""


class RangeNotSatisfiableError(ConnectionError):
    """The requested range starts after the end of the object."""

    def __init__(self, message: str = "the requested bytes are past the end of the file") -> None:
        super().__init__(message)


class ThrottledError(ConnectionError):
    """The server asks for fewer requests, and for a pause of at least `seconds`."""

    seconds = 0.0


class TokenRefreshError(PermissionError):
    """An access token could not be renewed. This is retried, since the token service may be down briefly."""


def error_for_status(
    status: int, detail: str, headers: Mapping[str, str] | None = None, *, throttles_with_503: bool = False
) -> OSError:
    """Returns the error for an HTTP status. `headers` must accept names in lower case."""
    message, wait = f"the server answered {status} {detail}", _requested_wait(headers or {})
    asks_to_wait = throttles_with_503 or "retry-after" in (headers or {})
    if status == 429 or (status == 503 and asks_to_wait):
        error = ThrottledError(message)
        error.seconds = wait
        return error
    if status >= 500 or status == 408:
        return ConnectionError(message)
    types = {401: PermissionError, 403: PermissionError, 404: FileNotFoundError, 410: FileNotFoundError}
    return types.get(status, RequestRejectedError)(message)


def _requested_wait(headers: Mapping[str, str]) -> float:
    """Returns the seconds to wait, from `Retry-After` or from the `RateLimit` header that the Hub sends."""
    retry_after = headers.get("retry-after", "")
    if date := email.utils.parsedate_tz(retry_after):
        return email.utils.mktime_tz(date) - time.time()
    if retry_after.isdecimal():
        return float(retry_after)
    reset = re.search(r";\s*r=0\s*;\s*t=([0-9]+)", headers.get("ratelimit", ""))
    return float(reset[1]) if reset else 0.0


def is_retryable(error: Exception) -> bool:
    """Returns whether the same request may succeed later.

    Each client library has its own errors for a broken connection, so an unknown error is retryable.
    """
    permanent = (
        RequestRejectedError,
        FileNotFoundError,
        PermissionError,
        ImportError,
        TypeError,
        NotImplementedError,
    )
    if isinstance(error, TokenRefreshError):
        return True
    if isinstance(error, OSError):
        return not isinstance(error, permanent) and error.errno not in DISK_FULL
    return not isinstance(error, (*permanent, ValueError)) and not _is_access_denied(error)


def _is_access_denied(error: Exception) -> bool:
    return isinstance(error, PermissionError) or "Credentials" in type(error).__name__


def redacted_error(error: Exception, url: str, storage_options: Mapping[str, object]) -> Exception:
    """Returns a built-in error like `error` that names `url` and contains no secrets.

    Raise it outside the `except` block, so that the original is not attached to it.
    """
    if isinstance(error, OSError) and error.errno in DISK_FULL:
        return OSError(error.errno, os.strerror(error.errno))
    kind: type[Exception] = next((kind for kind in _PUBLIC_TYPES if isinstance(error, kind)), OSError)
    cause = f"{type(error).__name__}: {redact_message(str(error), url, storage_options):.500}".rstrip(": .")
    if _is_access_denied(error):
        kind, cause = PermissionError, f"{cause}. Check the credentials, or pass them in storage_options="
    return kind(f"{redact_url(url)}: {cause}")
