"""A hub on the loopback interface that serves folders."""

import hashlib
import json
import threading
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer


class MockHub(ThreadingHTTPServer):
    def __init__(self):
        super().__init__(("127.0.0.1", 0), _Handler)
        self.url = f"http://127.0.0.1:{self.server_port}"
        self.repositories = {}  # name: {revision: folder}
        self.gates = {}  # name: the token that opens it
        self.requests = []  # (method, path, Authorization header)
        self.faults = {}  # the end of a path: the status that it gets, or None for no answer at all
        self.ended = threading.Event()
        threading.Thread(target=self.serve_forever, kwargs={"poll_interval": 0.01}, daemon=True).start()

    def shutdown(self):
        self.ended.set()
        super().shutdown()

    @staticmethod
    def commit(folder):
        return hashlib.sha1(str(folder).encode()).hexdigest()


class _Handler(BaseHTTPRequestHandler):
    def do_GET(self):
        hub, authorization = self.server, self.headers.get("Authorization")
        hub.requests.append((self.command, self.path, authorization))
        path = self.path.partition("?")[0]
        for ending, status in hub.faults.items():
            if path.endswith(ending):
                return self._answer(status, {}) if status else hub.ended.wait()
        owner, model, _, revision, filename = [*path.removeprefix("/api/models")[1:].split("/", 4), "", "main", ""][:5]
        name = f"{owner}/{model}"
        if name not in hub.repositories:
            return self._answer(404, {"X-Error-Code": "RepoNotFound"})
        if name in hub.gates and authorization != f"Bearer {hub.gates[name]}":
            return self._answer(403, {"X-Error-Code": "GatedRepo"})
        folders = hub.repositories[name]
        folder = (folders | {hub.commit(folder): folder for folder in folders.values()}).get(revision)
        if folder is None:
            return self._answer(404, {"X-Error-Code": "RevisionNotFound"})
        headers = {"X-Repo-Commit": hub.commit(folder)}
        if path.startswith("/api/") and "/tree/" not in path:
            files = [{"rfilename": str(file.relative_to(folder))} for file in folder.rglob("*") if file.is_file()]
            return self._answer(
                200, {}, json.dumps({"id": name, "sha": hub.commit(folder), "siblings": files}).encode()
            )
        if not (folder / filename).is_file():
            return self._answer(404, headers | {"X-Error-Code": "EntryNotFound"})
        content = (folder / filename).read_bytes()
        return self._answer(200, headers | {"ETag": f'"{hashlib.sha1(content).hexdigest()}"'}, content)

    do_HEAD = do_GET

    def _answer(self, status, headers, content=b""):
        self.send_response(status)
        for name, value in (headers | {"Content-Length": len(content)}).items():
            self.send_header(name, str(value))
        self.end_headers()
        if self.command == "GET":
            self.wfile.write(content)

    def log_message(self, *arguments):
        pass
