"""What can go wrong with a request, and whether asking again may help."""

import email.utils
import os
import time
from collections.abc import Mapping

from jaxloader.storage.atomic_write import DISK_FULL
from jaxloader.storage.redaction import redact_message, redact_url

_KINDS = (FileNotFoundError, PermissionError, TimeoutError, ConnectionError, OSError, ImportError, TypeError)


class RequestRejectedError(OSError):
    """An answer that asking again will not change."""


class ThrottledError(ConnectionError):
    """The server asks for fewer requests, and for a pause of at least `seconds`."""

    seconds = 0.0


def error_for_status(
    status: int, detail: str, retry_after: str | None = None, *, busy: bool = False
) -> OSError:
    """The error that an HTTP status stands for. `busy` says that a 503 is known to be throttling."""
    message = f"the server answered {status} {detail}"
    if status == 429 or (status == 503 and (busy or retry_after or "SlowDown" in detail)):
        throttled = ThrottledError(message)
        throttled.seconds = _seconds(retry_after or "")
        return throttled
    if status >= 500 or status == 408:
        return ConnectionError(message)
    kinds = {401: PermissionError, 403: PermissionError, 404: FileNotFoundError, 410: FileNotFoundError}
    return kinds.get(status, RequestRejectedError)(message)


def _seconds(retry_after: str) -> float:
    if date := email.utils.parsedate_tz(retry_after):
        return email.utils.mktime_tz(date) - time.time()
    return float(retry_after) if retry_after.isdecimal() else 0.0


def is_retryable(error: Exception) -> bool:
    """Whether the same request may work later. Each client has its own errors for a broken connection."""
    lasting = (
        RequestRejectedError,
        FileNotFoundError,
        PermissionError,
        ImportError,
        TypeError,
        NotImplementedError,
    )
    if isinstance(error, OSError):
        return not isinstance(error, lasting) and error.errno not in DISK_FULL
    return not isinstance(error, (*lasting, ValueError)) and not _is_denial(error)


def _is_denial(error: Exception) -> bool:
    return isinstance(error, PermissionError) or "Credentials" in type(error).__name__


def redacted_error(error: Exception, url: str, storage_options: Mapping[str, object]) -> Exception:
    """An error of the same broad kind that names `url` and holds no secret. Raise it outside `except`."""
    if isinstance(error, OSError) and error.errno in DISK_FULL:
        return OSError(error.errno, os.strerror(error.errno))
    kind: type[Exception] = next((k for k in (*_KINDS, ValueError) if isinstance(error, k)), OSError)
    cause = f"{type(error).__name__}: {redact_message(str(error), url, storage_options):.500}".rstrip(": .")
    if _is_denial(error):
        kind, cause = PermissionError, f"{cause}. Check the credentials, or pass them in storage_options="
    return kind(f"{redact_url(url)}: {cause}")
