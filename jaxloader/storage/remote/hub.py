"""The Hugging Face Hub. `huggingface_hub` lists files, and reads go to each file's download link."""

import asyncio
from typing import Any

from jaxloader.storage.remote.driver import Address, Driver, Response, Settings
from jaxloader.storage.remote.errors import error_for_status
from jaxloader.storage.remote.http import HttpDriver

_ACCESS_ADVICE = "If the repository is gated, accept its terms on the Hub, and log in with `hf auth login`"


class HubDriver(Driver):
    """The Hub limits requests to `/resolve/`, so each file's link is reused until it expires."""

    package, extra = "huggingface_hub", "hf"
    versioned_reads = True
    retries_denied_reads = False  # Anyone may list a gated repository, so a denial first shows in a read.

    def __init__(self, url: str, options: Settings) -> None:
        super().__init__(url, options)
        from huggingface_hub.utils import build_hf_headers

        self._http = HttpDriver("https://", {"headers": build_hf_headers(token=self.filesystem.token)})
        self._urls: dict[Address, Address] = {}
        self._first_etags: dict[Address, str | None] = {}
        self._api_lock = asyncio.Lock()

    async def call(self, method: str, *args: object, **options: object) -> Any:
        from huggingface_hub.utils import GatedRepoError, HfHubHTTPError

        try:
            async with self._api_lock:  # Concurrent calls would each list a folder before it is cached.
                return await super().call(method, *args, **options)
        except (OSError, HfHubHTTPError) as error:
            # The filesystem reports a gated repository as a missing file, and keeps the real error as the cause.
            if isinstance(error, GatedRepoError) or isinstance(error.__cause__, GatedRepoError):
                raise PermissionError(f"the Hub denied access. {_ACCESS_ADVICE}") from None
            if not isinstance(error, HfHubHTTPError) or error.response is None:
                raise
            detail = f"({error.server_message})" if error.server_message else ""
            raise error_for_status(error.response.status_code, detail, error.response.headers) from None

    async def get(self, address: Address, version: str | None, start: int, stop: int) -> Response:
        if address not in self._urls:
            self._urls[address] = Address(await self.call("url", address.path))
        try:
            response = await self._http.get(self._urls[address], None, start, stop)
        except PermissionError as error:
            raise PermissionError(f"{error}. {_ACCESS_ADVICE}") from None
        if response.info.page and not response.info.ranges:  # This is a notice, and not the file.
            return response
        # A listing and a download name versions differently. So a file keeps the `version` of its listing for
        # as long as its downloads have the same ETag as the first one.
        etag = response.info.version
        if etag == self._first_etags.setdefault(address, etag):
            return response._replace(info=response.info._replace(version=version or etag))
        return response
