"""Removes secrets from URLs and error messages."""

import os
import re
from collections.abc import Iterator, Mapping
from urllib.parse import quote, quote_plus, unquote

# In abfss://container@account, what looks like a login is the container.
_NOT_AZURE = "".join(f"(?<!{scheme}://)" for scheme in ("abfs", "abfss", "az", "wasb", "wasbs"))
_LOGIN = re.compile(rf"(?<=://)(?:{_NOT_AZURE}[^/\s]*|[^/\s:]*:(?![0-9]+/)\S*?)@")
_QUERY = re.compile(r"(?<=\S)\?(?=[\w.%~-]+=)[^\s'\"]*")
_WEB_QUERY = re.compile(r"(https?://[^\s?#]*)[?#][^\s'\"]*", re.IGNORECASE)
# A client may fetch a token by itself, so that we cannot find it in the options.
_AUTHORIZATION = re.compile(r"\b(Bearer |Basic |Credential=|Signature=)[\w.~+/=-]{8,}")
_SECRET_OPTION = re.compile(
    r"key|secret|token|pass|auth|credential|sig|cookie|header|params|connection", re.I
)
_SECRET_VARIABLES = ("AWS_ACCESS_KEY_ID", "AWS_SECRET_ACCESS_KEY", "AWS_SESSION_TOKEN")
_SHORTEST_SECRET = 4  # Hiding every "a" or "1" would make a message unreadable.


def redact_url(url: str) -> str:
    """Returns `url` without its login and its query string.

    >>> redact_url("https://me:password@example.org/train.bin?signature=abc")
    'https://example.org/train.bin'
    """
    return _LOGIN.sub("", _QUERY.sub("", _WEB_QUERY.sub(r"\1", url)))


def redact_message(message: str, url: str = "", storage_options: Mapping[str, object] | None = None) -> str:
    """Removes the logins and queries of URLs from `message`, and any key in `url`, the options or the environment.

    Raise the new error outside the `except` block. `from None` hides the original error, but keeps it attached.
    """
    secrets = {*_secrets(storage_options or {}), *(os.environ.get(name, "") for name in _SECRET_VARIABLES)}
    for login in _LOGIN.findall(url):
        secrets.update(login[:-1].split(":", 1))
    query = url.partition("?")[2]
    secrets.update(value for part in query.split("&") if len(value := part.split("=", 1)[-1]) >= 8)
    message = _AUTHORIZATION.sub("***", redact_url(message))
    spellings = {spell(s) for s in secrets for spell in (str, unquote, quote, quote_plus, _escaped)}
    for secret in sorted(spellings, key=len, reverse=True):
        if len(secret) >= _SHORTEST_SECRET:
            message = message.replace(secret, "***")
    return message


def _escaped(text: str) -> str:
    return repr(text)[1:-1]


def _secrets(value: object, secret: bool = False) -> Iterator[str]:
    if isinstance(value, Mapping):
        for name, item in value.items():
            yield from _secrets(item, secret or bool(_SECRET_OPTION.search(str(name))))
    elif isinstance(value, list | tuple):
        for item in value:
            yield from _secrets(item, secret)
    elif isinstance(value, str):
        yield from (login[:-1].split(":", 1)[-1] for login in _LOGIN.findall(value))
        if secret:
            yield from (value, *value.split()[-1:])  # Also hide the token in "Bearer token".
