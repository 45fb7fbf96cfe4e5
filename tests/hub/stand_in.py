"""The part of the Hub's API that the real client needs, on loopback, in memory, with faults on request."""

import base64
import hashlib
import json
import re
import threading
from dataclasses import dataclass, field
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer
from urllib.parse import unquote, urlsplit

TOKEN = "hf_" + "x" * 34


def git_id(content):
    return hashlib.sha1(b"blob %d\0" % len(content) + content).hexdigest()


def large_file(path, content):
    pointer = {"oid": hashlib.sha256(content).hexdigest(), "size": len(content), "pointerSize": 130}
    return {"lfs": pointer} if path.endswith(".safetensors") else {}


class Refusal(Exception):
    def __init__(self, status, code="", message="", headers=None):
        self.status, self.code, self.message, self.headers = status, code, message, headers or {}


@dataclass
class Repo:
    private: bool
    commits: dict = field(default_factory=lambda: {"0" * 40: {}})
    refs: dict = field(default_factory=lambda: {"main": "0" * 40})

    def resolve(self, revision):
        commit = self.refs.get(revision or "main", revision)
        if commit not in self.commits:
            raise Refusal(404, "RevisionNotFound")
        return commit

    def files(self, revision="main"):
        return self.commits[self.resolve(revision)]


class Hub(ThreadingHTTPServer):
    def __init__(self):
        super().__init__(("127.0.0.1", 0), Handler)
        self.url = f"http://127.0.0.1:{self.server_port}"
        self.repos, self.objects, self.uploads = {}, {}, []
        self.requests, self.commit_sizes = [], []
        # A pattern of "METHOD path", and the statuses to answer its next requests with.
        self.faults = {}
        threading.Thread(target=self.serve_forever, args=(0.02,), daemon=True).start()


class Handler(BaseHTTPRequestHandler):
    def log_message(self, *_):
        pass

    def answer(self):
        self.body = self.rfile.read(int(self.headers.get("Content-Length", 0)))
        self.extra = {}
        request = f"{self.command} {urlsplit(self.path).path}"
        self.server.requests.append(request)
        try:
            for pattern, statuses in self.server.faults.items():
                if statuses and re.search(pattern, request) and (fault := statuses.pop(0)):
                    raise fault if isinstance(fault, Refusal) else Refusal(fault)
            status, content = 200, self.route(request)
        except Refusal as refusal:
            status, content, self.extra = (
                refusal.status,
                {"error": refusal.message or refusal.code},
                self.extra | refusal.headers | {"X-Error-Code": refusal.code},
            )
        content = content if isinstance(content, bytes) else json.dumps(content).encode()
        self.send_response(status)
        for name, value in (self.extra | {"Content-Length": len(content)}).items():
            self.send_header(name, value)
        self.end_headers()
        if self.command != "HEAD":
            self.wfile.write(content)

    do_GET = do_HEAD = do_POST = do_PUT = do_DELETE = answer

    def route(self, request):
        repo = r"([^/]+/[^/]+?)"
        routes = {
            r"POST /api/repos/create": self.create,
            r"POST /api/validate-yaml": dict,
            rf"POST /api/models/{repo}/preupload/(.+)": self.preupload,
            rf"POST /api/models/{repo}/commit/(.+)": self.commit,
            rf"POST /api/models/{repo}/branch/(.+)": self.branch,
            rf"POST /api/models/{repo}/tag/(.+)": self.tag,
            rf"DELETE /api/models/{repo}/tag/(.+)": lambda name, tag: self.repo(name).refs.pop(tag),
            rf"POST /{repo}\.git/info/lfs/objects/batch": self.batch,
            r"PUT /objects/(\w+)": self.store,
            rf"GET /api/models/{repo}/refs": self.refs,
            rf"GET /api/models/{repo}/lfs-files": self.large_files,
            rf"POST /api/models/{repo}/lfs-files/batch": self.forget,
            rf"GET /api/models/{repo}/tree/([^/]+)(/.*)?": self.tree,
            rf"GET /api/(?:models|datasets)/{repo}(?:/revision/(.+))?": self.info,
            rf"(?:GET|HEAD) (?:/datasets)?/{repo}/resolve/([^/]+)/(.+)": self.file,
        }
        for pattern, handle in routes.items():
            if found := re.fullmatch(pattern, request):
                if request.startswith(("POST", "DELETE")) and not self.is_owner():
                    raise Refusal(401)
                return handle(*(part and unquote(part) for part in found.groups()))
        raise Refusal(404, "EntryNotFound")

    def is_owner(self):
        return self.headers.get("Authorization") == f"Bearer {TOKEN}"

    def repo(self, name):
        repo = self.server.repos.get(name)
        if repo is None or (repo.private and not self.is_owner()):
            raise Refusal(404, "RepoNotFound")
        return repo

    def create(self):
        asked = json.loads(self.body)
        name = f"{asked.get('organization') or 'me'}/{asked['name']}"
        self.server.repos.setdefault(name, Repo(bool(asked.get("private") or asked.get("visibility") == "private")))
        return {"url": f"{self.server.url}/{name}"}

    def preupload(self, name, revision):
        paths = [file["path"] for file in json.loads(self.body)["files"]]
        modes = {path: "lfs" if path.endswith(".safetensors") else "regular" for path in paths}
        return {"files": [{"path": path, "uploadMode": mode, "shouldIgnore": False} for path, mode in modes.items()]}

    def batch(self, name):
        # Every object is asked for, so that a test sees all that a push sends.
        objects = json.loads(self.body)["objects"]
        return {
            "objects": [o | {"actions": {"upload": {"href": f"{self.server.url}/objects/{o['oid']}"}}} for o in objects]
        }

    def store(self, oid):
        self.server.objects[oid] = self.body
        self.server.uploads.append(oid)
        return {}

    def commit(self, name, revision):
        repo = self.repo(name)
        files = dict(repo.files(revision))
        self.server.commit_sizes.append(len(self.body.splitlines()) - 1)
        for line in map(json.loads, self.body.splitlines()):
            value = line["value"]
            if line["key"] == "file":
                files[value["path"]] = base64.b64decode(value["content"])
            elif line["key"] == "lfsFile":
                files[value["path"]] = self.server.objects[value["oid"]]
            elif line["key"] == "deletedFile":
                del files[value["path"]]
        commit = repo.refs[revision] = git_id(self.body + repo.refs[revision].encode())
        repo.commits[commit] = files
        return {"commitOid": commit, "commitUrl": f"{self.server.url}/{name}/commit/{commit}"}

    def branch(self, name, branch):
        return self.repo(name).refs.setdefault(branch, self.repo(name).refs["main"])

    def tag(self, name, revision):
        repo, tag = self.repo(name), json.loads(self.body)["tag"]
        if tag in repo.refs:
            raise Refusal(409)
        repo.refs[tag] = repo.resolve(revision)
        return {}

    def refs(self, name):
        refs = [{"name": ref, "ref": ref, "targetCommit": commit} for ref, commit in self.repo(name).refs.items()]
        return {"branches": refs[:1], "tags": refs[1:], "converts": []}

    def large_files(self, name):
        fixed = {"filename": "", "oid": "", "pushedAt": "2026-01-01T00:00:00.000Z"}
        return [fixed | {"fileOid": oid, "size": len(content)} for oid, content in self.server.objects.items()]

    def forget(self, name):
        for oid in json.loads(self.body)["deletions"]["sha"]:
            del self.server.objects[oid]
        return {}

    def info(self, name, revision):
        repo = self.repo(name)
        siblings = [{"rfilename": path} for path in repo.files(revision)]
        return {"id": name, "sha": repo.resolve(revision), "private": repo.private, "siblings": siblings}

    def tree(self, name, revision, folder):
        files = {
            path: content
            for path, content in self.repo(name).files(revision).items()
            if f"/{path}".startswith(folder or "")
        }
        return [
            {"type": "file", "path": path, "size": len(content), "oid": git_id(content)} | large_file(path, content)
            for path, content in files.items()
        ]

    def file(self, name, revision, path):
        repo = self.repo(name)
        self.extra["X-Repo-Commit"] = repo.resolve(revision)
        if path not in repo.files(revision):
            raise Refusal(404, "EntryNotFound")
        self.extra["ETag"] = f'"{git_id(repo.files(revision)[path])}"'
        return repo.files(revision)[path]
