"""As much of the Hub's HTTP API as an upload uses, on 127.0.0.1. Only `me` may own a repository."""

import base64
import json
import threading
from contextlib import contextmanager
from http.server import BaseHTTPRequestHandler, HTTPServer


class _Handler(BaseHTTPRequestHandler):
    def do_POST(self):
        body = self.rfile.read(int(self.headers.get("Content-Length", 0)))
        status, answer = self._answer(self.path.partition("?")[0].split("/")[2:], body)
        self.send_response(status)
        self.send_header("Content-Type", "application/json")
        self.end_headers()
        self.wfile.write(json.dumps(answer).encode())

    do_GET = do_POST

    def _answer(self, path, body):
        repos, url = self.server.repos, self.server.url
        match path:
            case ["validate-yaml"]:
                return 200, {}
            case ["repos", "create"] if (asked := json.loads(body))["organization"] == "me":
                name = f"me/{asked['name']}"
                status = 409 if name in repos else 200
                private = asked.get("private") or asked.get("visibility") == "private"
                repos.setdefault(name, {"private": private, "files": {}})
                return status, {"url": f"{url}/{name}"}
            case ["models", "me", name]:
                return 200, {"id": f"me/{name}", "private": repos[f"me/{name}"]["private"]}
            case ["models", "me", name, "tree", *_]:
                files = repos[f"me/{name}"]["files"]
                return 200, [{"type": "file", "path": p, "size": 0, "oid": "0"} for p in files]
            case ["models", "me", _, "preupload", _]:
                mode = {"uploadMode": "regular", "shouldIgnore": False}
                return 200, {"files": [file | mode for file in json.loads(body)["files"]]}
            case ["models", "me", name, "commit", _]:
                files = repos[f"me/{name}"]["files"]
                for line in map(json.loads, body.splitlines()):
                    if line["key"] == "file":
                        files[line["value"]["path"]] = base64.b64decode(line["value"]["content"])
                    elif line["key"] == "deletedFile":
                        del files[line["value"]["path"]]
                return 200, {"commitUrl": f"{url}/me/{name}/commit/0", "commitOid": "0"}
        return 403, {"error": "Not allowed."}

    def log_message(self, *_):
        pass


@contextmanager
def serving(repos):
    """A server with `url`, and `repos`: by name, whether each is `private`, and its `files`."""
    with HTTPServer(("127.0.0.1", 0), _Handler) as server:
        server.repos, server.url = repos, f"http://127.0.0.1:{server.server_port}"
        threading.Thread(target=server.serve_forever).start()
        try:
            yield server
        finally:
            server.shutdown()
