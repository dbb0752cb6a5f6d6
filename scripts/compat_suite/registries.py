"""Serves each registry on a loopback port of its own, so that none is reachable for another's sake."""

from __future__ import annotations

import threading
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer
from pathlib import Path
from urllib.parse import unquote, urlsplit

from . import packages

# The network is the suite's own, so its ports are free.
URLS = {kind: f"http://127.0.0.1:{port}" for port, kind in enumerate(packages.KINDS, 7001)}
TOKEN = "dummy-registry-token"
# Debian's builds of Maven's plugins.
MAVEN_PLUGINS = Path("/usr/share/maven-repo")
TYPES = {".json": "application/json", ".html": "text/html"}


def handler_for(roots: list[Path]) -> type[BaseHTTPRequestHandler]:
    class Handler(BaseHTTPRequestHandler):
        def do_GET(self) -> None:
            self.wfile.write(self.start_response())

        def do_HEAD(self) -> None:
            self.start_response()

        def start_response(self) -> bytes:
            name = unquote(urlsplit(self.path).path).strip("/")
            candidates = (root / name / index for root in roots for index in ("", "index.json", "index.html"))
            found = next((path for path in candidates if path.is_file()), None)
            if name.startswith("@private") and self.headers["Authorization"] != f"Bearer {TOKEN}":
                status, found = 401, None
            else:
                status = 200 if found else 404
            body = found.read_bytes() if found else b""
            self.send_response(status)
            self.send_header("Content-Type", TYPES.get(found.suffix if found else "", "application/octet-stream"))
            self.send_header("Content-Length", str(len(body)))
            self.end_headers()
            return body

        def log_message(self, format: str, *args: object) -> None:
            """The table is the only output."""

    return Handler


def start(root: Path) -> None:
    for kind, build in packages.KINDS.items():
        packages.write(root / kind, build(URLS[kind]))
        roots = [root / kind, *([MAVEN_PLUGINS] if kind == "maven" else [])]
        server = ThreadingHTTPServer(("127.0.0.1", urlsplit(URLS[kind]).port or 0), handler_for(roots))
        threading.Thread(target=server.serve_forever, daemon=True).start()
