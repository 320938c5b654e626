"""A minimal Hub on 127.0.0.1, which the real client can push to and load from."""

import base64
import hashlib
import json
import re
import threading
from dataclasses import dataclass, field
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer
from urllib.parse import unquote, urlparse

WRITE_TOKEN = "hf_writer"
READ_TOKEN = "hf_reader"
ROUTE_PATTERN = re.compile(
    r"/(?:api/)?(?:(?P<type>models|datasets)/)?(?P<name>(?:me|others)/[\w.-]+?)(?:\.git)?"
    r"(?:/(?P<action>\w+)(?P<subpath>/.*)?)?"
)


@dataclass
class Repo:
    private: bool
    files: dict[str, bytes] = field(default_factory=dict)
    pull_requests: list["Repo"] = field(default_factory=list)
    commit_sizes: list[int] = field(default_factory=list)

    @property
    def sha(self):
        return hashlib.sha1(repr(sorted(self.files.items())).encode()).hexdigest()


class LoopbackHub(ThreadingHTTPServer):
    """`commit_failures` holds a `(status, headers)` response for each of the next commits."""

    def __init__(self):
        super().__init__(("127.0.0.1", 0), RequestHandler)
        self.url = f"http://127.0.0.1:{self.server_port}"
        self.repos = {}
        self.blobs = {}
        self.commit_failures = []
        threading.Thread(target=self.serve_forever, args=[0.02], daemon=True).start()


class RequestHandler(BaseHTTPRequestHandler):
    def log_message(self, *arguments):
        pass

    def send_content(self, content, status=200, headers=None):
        body = content if isinstance(content, bytes) else json.dumps(content).encode()
        self.send_response(status)
        for name, value in {**(headers or {}), "Content-Length": len(body)}.items():
            self.send_header(name, value)
        self.end_headers()
        if self.command != "HEAD":
            self.wfile.write(body)

    def handle_request(self):
        path = unquote(urlparse(self.path).path)
        body = self.rfile.read(int(self.headers.get("Content-Length", 0)))
        token = self.headers.get("Authorization", "").removeprefix("Bearer ")
        if self.command == "PUT":
            self.server.blobs[path.split("/")[-1]] = body
            return self.send_content({})
        if token not in (WRITE_TOKEN, READ_TOKEN):
            return self.send_content({"error": "Invalid credentials"}, 401)
        if path == "/api/validate-yaml":
            return self.send_content({})
        if path == "/api/whoami-v2":
            return self.send_content({"name": "me"})
        if path == "/api/repos/create":
            return self.create_repo(json.loads(body), token)
        route = ROUTE_PATTERN.fullmatch(path)
        key = route and (f"datasets/{route['name']}" if route["type"] == "datasets" else route["name"])
        if key not in self.server.repos:
            return self.send_content({}, 404, {"X-Error-Code": "RepoNotFound"})
        repo = self.server.repos[key]
        if route["action"] not in ("preupload", "info", "commit"):
            return self.handle_read(repo, route)
        # Anyone may open a pull request, and upload its large files. Only the owner may commit.
        is_pull_request = "create_pr=1" in self.path
        is_allowed = route["name"].startswith("me/") or is_pull_request or route["action"] == "info"
        if token != WRITE_TOKEN or not is_allowed:
            return self.send_content({}, 403)
        if route["action"] == "commit":
            return self.handle_commit(repo, route, body, is_pull_request)
        return self.handle_preupload(route, json.loads(body))

    do_GET = do_HEAD = do_POST = do_PUT = handle_request

    def create_repo(self, request, token):
        if token != WRITE_TOKEN or request.get("organization") not in (None, "me"):
            return self.send_content({"error": "No right to create"}, 403)
        prefix = "datasets/" if request.get("type") == "dataset" else ""
        key = f"{prefix}me/{request['name']}"
        status = 409 if key in self.server.repos else 200
        self.server.repos.setdefault(key, Repo(bool(request.get("private") or request.get("visibility") == "private")))
        return self.send_content({"url": f"{self.server.url}/{key}"}, status)

    def handle_preupload(self, route, request):
        if route["action"] == "info":
            objects = [
                blob | {"actions": {"upload": {"href": f"{self.server.url}/blobs/{blob['oid']}"}}}
                for blob in request["objects"]
            ]
            return self.send_content({"transfer": "basic", "objects": objects})
        files = []
        for file in request["files"]:
            mode = "regular" if file["path"].endswith((".json", ".md", ".py")) else "lfs"
            files.append({"path": file["path"], "uploadMode": mode, "shouldIgnore": False})
        return self.send_content({"files": files})

    def handle_commit(self, repo, route, body, is_pull_request):
        if self.server.commit_failures:
            return self.send_content({"error": "The commit was rejected"}, *self.server.commit_failures.pop(0))
        if is_pull_request:
            repo.pull_requests.append(Repo(repo.private, dict(repo.files)))
            repo = repo.pull_requests[-1]
        _, *operations = map(json.loads, body.splitlines())
        repo.commit_sizes.append(len(operations))
        for operation in operations:
            value = operation["value"]
            if operation["key"] == "deletedFile":
                del repo.files[value["path"]]
            elif operation["key"] == "lfsFile":
                repo.files[value["path"]] = self.server.blobs[value["oid"]]
            else:
                repo.files[value["path"]] = base64.b64decode(value["content"])
        url = f"{self.server.url}/{route['name']}"
        return self.send_content(
            {"commitOid": repo.sha, "commitUrl": f"{url}/commit/{repo.sha}", "pullRequestUrl": f"{url}/discussions/1"}
        )

    def handle_read(self, repo, route):
        revision, _, name = (route["subpath"] or "/main")[1:].partition("/")
        sha = repo.sha
        if revision not in ("main", sha):
            return self.send_content({}, 404, {"X-Error-Code": "RevisionNotFound"})
        if route["action"] in (None, "revision"):
            siblings = [{"rfilename": path} for path in repo.files]
            return self.send_content({"id": route["name"], "sha": sha, "private": repo.private, "siblings": siblings})
        entries = {
            path: {"type": "file", "path": path, "size": len(content), "oid": hashlib.sha1(content).hexdigest()}
            for path, content in repo.files.items()
            if path.startswith(name)
        }
        if route["action"] == "tree" and entries:
            return self.send_content(list(entries.values()))
        if route["action"] == "resolve" and name in entries:
            return self.send_content(repo.files[name], 200, {"ETag": f'"{entries[name]["oid"]}"', "X-Repo-Commit": sha})
        return self.send_content({}, 404, {"X-Error-Code": "EntryNotFound", "X-Repo-Commit": sha})
