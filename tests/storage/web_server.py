"""A server on loopback that serves a folder, and misbehaves on request.

It speaks plain HTTP, which passes for S3's reads, and as much of GCS and of the Hugging Face Hub as reading
takes. It lists no bucket.
"""

import contextlib
import gzip
import itertools
import json
import re
import threading
import zlib
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer
from urllib.parse import parse_qsl, unquote, urlsplit

PAGE = b"<html><body>" + b"We will be back soon. " * 9000 + b"</body></html>"
HTML = {"Content-Type": "text/html; charset=utf-8"}

_GCS = re.compile(r"(/download)?/storage/v1/b/([^/]+)/o/(.+)")
_SESSION = (  # S3 Express gives keys of its own for each bucket.
    b"<CreateSessionResult><Credentials><SessionToken>token</SessionToken><AccessKeyId>SESSIONKEY</AccessKeyId>"
    b"<SecretAccessKey>secret</SecretAccessKey><Expiration>2999-01-01T00:00:00Z</Expiration></Credentials>"
    b"</CreateSessionResult>"
)


def version_of(content):
    return str(zlib.crc32(content))


class Server(ThreadingHTTPServer):
    request_queue_size = 512

    def __init__(self, folder):
        super().__init__(("127.0.0.1", 0), Handler)
        self.folder, self.url = folder, f"http://127.0.0.1:{self.server_port}"
        self.faults = iter(())
        """What goes wrong with the coming requests: a status, or a word that `Handler` knows."""
        self.delay, self.absent, self.query, self.retry_after = 0.0, 404, None, None
        self.old = {}
        """Content that has been replaced, by version."""
        self.requests, self.sent, self.busy, self.busiest = [], 0, 0, 0
        self.authorizations = set()
        self.downloads, self.link_number = None, 0
        """If set, `/resolve/` redirects to a signed link on that server. Raising its number expires its links."""
        self.gated = None
        """The start of the paths that answer as for a gated repository."""
        self.retry_header = "Retry-After"
        self.lock, self.closing = threading.Lock(), threading.Event()

    @property
    def signature(self):
        return f"link={self.link_number}&name=UTF-8%27%27a%2Fb%7E&Signature=hush%2Bhush"

    def always(self, fault):
        self.faults = itertools.repeat(fault)

    def handle_error(self, *_):
        """Clients hang up in the middle of an answer on purpose."""


class Handler(BaseHTTPRequestHandler):
    protocol_version = "HTTP/1.1"
    disable_nagle_algorithm = True

    def do_GET(self):
        server = self.server
        with server.lock:
            fault = next(server.faults, None)
            server.requests.append(self.path)
            server.authorizations.add(self.headers.get("Authorization"))
            server.busy += 1
            server.busiest = max(server.busiest, server.busy)
        server.closing.wait({"stall": 600, "late": 0.3}.get(fault, server.delay))
        with server.lock:
            server.busy -= 1
        if self.command == "POST":
            self.body = self.rfile.read(int(self.headers["Content-Length"])).decode()
        if fault in ("drop", "stall"):
            self.close_connection = True
        elif isinstance(fault, int):
            wait = {server.retry_header: server.retry_after} if server.retry_after else {}
            self.answer(fault, b"", wait, reason=f"No {self.path} {self.headers.get('Authorization')}")
        elif fault == "slow down":
            self.answer(503, b"<Error><Code>SlowDown</Code><Message>Less, please.</Message></Error>")
        elif fault == "chunked page":
            self.answer(200, PAGE, HTML, framing="chunked")
        elif fault == "chunked notice":
            self.answer(200, PAGE, {"Content-Type": "text/plain"}, framing="chunked")
        elif fault == "short page":
            self.answer(200, PAGE[:40], HTML)
        elif fault == "short notice":
            self.answer(200, b"down", {"Content-Type": "text/plain"})
        elif fault == "ranged page":
            self.send_content(PAGE * 2, None, HTML)
        else:
            self.route(fault)

    do_HEAD = do_GET

    def route(self, fault):
        server, parts = self.server, urlsplit(self.path)
        query, gcs = dict(parse_qsl(parts.query)), _GCS.fullmatch(parts.path)
        if server.gated and parts.path.startswith(server.gated):
            return self.answer(403, b"", {"X-Error-Code": "GatedRepo"})
        if parts.path == "/token":
            return self.answer(200, b'{"access_token": "renewed", "expires_in": 3600}')
        if parts.path.startswith("/api/"):
            return self.describe_repository(parts.path)
        name = f"{gcs[2]}/{gcs[3]}" if gcs else re.sub("/datasets/org/(.*)/resolve/main", r"\1", parts.path)
        file = server.folder / unquote(name).lstrip("/")
        if server.downloads and "/resolve/" in parts.path and file.is_file():
            link = f"{server.downloads.url}/{name}?{server.downloads.signature}"
            if "Range" in self.headers:  # The Hub then signs the link for that range alone.
                link += f"&only={self.headers['Range']}"
            return self.answer(
                302, b"Found", {"Location": link, "X-Linked-Etag": version_of(file.read_bytes())}
            )
        bound = f"{server.signature}&only={self.headers.get('Range')}"
        if "link" in query and parts.query not in (server.signature, bound):
            return self.answer(403, b"")
        if server.query not in (None, parts.query) or (fault == "no links" and "Signature" in parts.query):
            return self.answer(403, b"")
        if parts.path.endswith("/o") or "list-type" in query:
            return self.answer(403, b"")
        if parts.query == "session":
            return self.answer(200, _SESSION)
        content = file.read_bytes() if file.is_file() else None
        wanted = query.get("generation") or query.get("versionId")
        if wanted and (content is None or wanted != version_of(content)):
            content = server.old.get(wanted)
        if content is None:
            return self.answer(server.absent, b"<html></html>" * (server.absent == 200), HTML)
        version, encoding = version_of(content), "gzip" if fault == "gzip" else None
        content = gzip.compress(content, mtime=0) if encoding and file.suffix != ".gz" else content
        if gcs and not gcs[1]:
            stated = {"size": str(len(content)), "generation": version, "contentEncoding": encoding}
            body = json.dumps(stated).encode()
            return self.answer(200, body, cut=fault == "cut")
        headers = {"ETag": f'"tag{version}"', "x-goog-generation": version}
        self.send_content(content, fault, headers | ({"Content-Encoding": encoding} if encoding else {}))

    def describe_repository(self, path):
        """Each folder is the data set `org/folder`."""
        name, tree = re.fullmatch("/api/datasets/org/([^/]+)(/tree|/paths-info)?.*", path).groups()
        files = [
            {
                "type": "file",
                "path": file.name,
                "size": file.stat().st_size,
                "oid": version_of(file.read_bytes()),
            }
            for file in (self.server.folder / name).iterdir()
        ]
        if self.command == "POST":
            files = [file for file in files if re.search(rf"{file['path']}(?![.\w])", self.body)]
        self.answer(200, json.dumps(files if tree else {"id": f"org/{name}"}).encode())

    do_POST = do_GET

    def send_content(self, content, fault, headers):
        asked = re.fullmatch(r"bytes=(\d+)-(\d+)", self.headers.get("Range", ""))
        if fault in ("chunked", "chunked and cut", "unframed and cut"):
            return self.answer(200, content, headers, framing=fault.split()[0], cut=fault.endswith("cut"))
        if not asked or fault == "whole":
            return self.answer(200, content, headers)
        start, stop = int(asked[1]), min(int(asked[2]) + 1, len(content))
        if start >= len(content):
            return self.answer(416, b"", {"Content-Range": f"bytes */{len(content)}"})
        start += 2 * (fault == "shifted")
        stop = (
            max(start, stop - 2)
            if fault == "short"
            else min(stop, start + 30_000)
            if fault == "capped"
            else stop
        )
        headers = headers | {"Content-Range": f"bytes {start}-{stop - 1}/{len(content)}"}
        self.answer(206, content[start:stop], headers, cut=fault == "cut")

    def answer(self, status, body, headers=None, *, framing="length", cut=False, reason=None):
        self.send_response(status, reason)
        frames = {"length": {"Content-Length": len(body)}, "chunked": {"Transfer-Encoding": "chunked"}}
        for name, value in (frames.get(framing, {"Connection": "close"}) | (headers or {})).items():
            self.send_header(name, value)
        self.end_headers()
        if self.command != "HEAD":
            with self.server.lock:
                self.server.sent += len(body)
            body = body[: len(body) // 2] if cut else body
            if framing == "chunked":
                body = b"%x\r\n%b\r\n" % (len(body), body) + (b"" if cut else b"0\r\n\r\n")
            self.wfile.write(body)
        self.close_connection = cut

    def log_message(self, *_):
        pass


@contextlib.contextmanager
def serving(folder):
    with Server(folder) as server:
        threading.Thread(target=server.serve_forever, args=(0.005,), daemon=True).start()
        try:
            yield server
        finally:
            server.closing.set()
            server.shutdown()
