"""What the tests of the vendors' SDKs share."""

import json
import subprocess
import threading
import urllib.error
import urllib.request
from contextlib import contextmanager
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer
from pathlib import Path

PROJECT = Path(__file__).resolve().parents[2]
CLIS = PROJECT / ".tools/node_modules/.bin"


def script(*steps):
    return f"SCRIPT: {json.dumps(steps)}"


def repository(path, env):
    path.mkdir(exist_ok=True)
    identity = "git config user.name T; git config user.email t@example.test"
    start = f"git init -q -b main; {identity}; git commit -qm 0 --allow-empty"
    subprocess.run(["sh", "-ec", start], cwd=path, env=env, check=True)
    return path


@contextmanager
def recorder(model_url):
    """Stands in front of the scripted model. Yields its URL, and the headers and body of each request."""
    requests = []
    direct = urllib.request.build_opener(urllib.request.ProxyHandler({}))

    class Handler(BaseHTTPRequestHandler):
        def do_GET(self):
            # Codex gives WebSockets up at once only on this answer.
            self.wfile.write(b"HTTP/1.1 426 Upgrade Required\r\ncontent-length: 0\r\nconnection: close\r\n\r\n")

        def do_POST(self):
            body = self.rfile.read(int(self.headers["content-length"]))
            requests.append(({name.lower(): value for name, value in self.headers.items()}, json.loads(body)))
            try:
                reply = direct.open(model_url + self.path, body)
            except urllib.error.HTTPError as error:
                reply = error
            with reply:
                self.send_response(reply.status)
                self.send_header("content-type", reply.headers["content-type"])
                self.end_headers()
                self.wfile.write(reply.read())

        def log_message(self, *_):
            pass

    with ThreadingHTTPServer(("127.0.0.1", 0), Handler) as server:
        threading.Thread(target=server.serve_forever, args=(0.01,), daemon=True).start()
        yield f"http://127.0.0.1:{server.server_port}", requests
        server.shutdown()


def fan_out(run, root, env, name, status):
    """Has `run` give an example six tasks, of which one fails once with `status`. Returns the merged files."""
    tasks = [script({"shell": f"echo {number} > {number}.txt"}) for number in range(5)]
    # The model counts attempts by script, so each run of the example needs one of its own.
    failing = [{"shell": "echo 5 >> 5.txt"}, {"http_error": status, "times": 1, "text": name}]
    workspace = repository(root / name, env)
    run(workspace, [*tasks, script(*failing)])
    return {path.name: path.read_text() for path in workspace.glob("*.txt")}


MERGED = {**{f"{number}.txt": f"{number}\n" for number in range(5)}, "5.txt": "5\n5\n"}
