"""A stand-in for the Hugging Face Hub on loopback, for the real huggingface_hub to talk to."""

import base64
import hashlib
import json
import re
from dataclasses import dataclass, field
from fnmatch import fnmatchcase
from pathlib import Path
from urllib.parse import parse_qs

import yaml

from support.loopback import Refusal, Reply, Service, route

USER = "alice"
WRITE_TOKEN = "hf_" + "w" * 34
READ_TOKEN = "hf_" + "r" * 34

_REPO = r"(?P<repo>[\w.-]+/[\w.-]+)"
_LARGE_NAMES = ("*.safetensors", "*.bin", "*.pt", "*.pkl", "*.onnx", "*.model")
_GITATTRIBUTES = "".join(f"{name} filter=lfs diff=lfs merge=lfs -text\n" for name in _LARGE_NAMES)


def is_large(path, size):
    return size > 10 * 2**20 or any(fnmatchcase(path, pattern) for pattern in _LARGE_NAMES)


def blob_id(content):
    return hashlib.sha1(b"blob %d\0" % len(content) + content).hexdigest()


@dataclass(frozen=True)
class Large:
    """A pointer to large-file storage. Other files are stored as their bytes."""

    sha256: str
    size: int


@dataclass
class Commit:
    id: str
    title: str
    files: dict
    description: str = ""


@dataclass
class Repo:
    private: bool = False
    commits: list = field(default_factory=list)
    pulls: list = field(default_factory=list)
    objects: set = field(default_factory=set)  # large files belong to a repo

    @property
    def head(self):
        return self.commits[-1]

    def make_commit(self, title, files):
        parent = self.head.id if self.commits else id(self)
        return Commit(hashlib.sha1(f"{parent} {title} {files}".encode()).hexdigest(), title, files)


class Hub(Service):
    def __init__(self, storage):
        super().__init__()
        self.storage = storage
        self.repos = {}
        self.objects = {}  # SHA-256 to path
        self.has_xet = True
        self.copies_between_repos = True

    # What a test does directly.

    def create(self, name, private=False):
        repo = self.repos[name] = Repo(private)
        files = {".gitattributes": _GITATTRIBUTES.encode()}
        repo.commits.append(repo.make_commit("initial commit", files))
        return repo

    def push(self, name, files, title="Upload files"):
        """Commit as the repo's owner would. A value is bytes, text or a path; None deletes."""
        repo = self.repos.get(name) or self.create(name)
        stored = {path: self._store(repo, path, value) for path, value in files.items()}
        after = {
            path: file for path, file in (repo.head.files | stored).items() if file is not None
        }
        repo.commits.append(repo.make_commit(title, after))
        return repo.head.id

    def mirror(self, name, snapshot):
        """Serve a model from the local cache, under its own commit id."""
        self.push(name, {file.name: file for file in snapshot.iterdir() if file.is_file()})
        self.repos[name].head.id = snapshot.name

    def files(self, name):
        return {path: self._content(file) for path, file in self.repos[name].head.files.items()}

    def _store(self, repo, path, value):
        value = value.encode() if isinstance(value, str) else value
        if isinstance(value, Path) and not is_large(path, value.stat().st_size):
            value = value.read_bytes()
        if value is None or (isinstance(value, bytes) and not is_large(path, len(value))):
            return value
        if isinstance(value, bytes):
            content, value = value, self.storage / hashlib.sha256(value).hexdigest()
            value.write_bytes(content)
        sha256 = value.resolve().name  # as the cache names its files
        if not re.fullmatch("[0-9a-f]{64}", sha256):
            sha256 = hashlib.sha256(value.read_bytes()).hexdigest()
        self.objects[sha256] = value
        repo.objects.add(sha256)
        return Large(sha256, value.stat().st_size)

    def _content(self, file):
        return self.objects[file.sha256].read_bytes() if isinstance(file, Large) else file

    # The protocol.

    def _authorise(self, request, write=False):
        if request.token not in (WRITE_TOKEN, READ_TOKEN):
            # It quotes the token, as a careless proxy might.
            headers = {"X-Error-Message": "Invalid credentials in Authorization header"}
            raise Refusal(401, f"Invalid token {request.token}", headers)
        if write and request.token != WRITE_TOKEN:
            raise Refusal(403, "You have read access but not the required permissions")

    def _repo(self, request, name, write=False):
        if write or request.token:
            self._authorise(request, write)
        repo = self.repos.get(name)
        if repo is None or (repo.private and not request.token):
            status = 404 if request.token else 401
            raise Refusal(status, "Repository not found", {"X-Error-Code": "RepoNotFound"})
        return repo

    def _commit(self, request, name, revision):
        repo = self._repo(request, name)
        named = (commit for commit in repo.commits if commit.id.startswith(revision))
        if found := repo.head if revision == "main" else next(named, None):
            return found
        raise Refusal(404, "Invalid rev id", {"X-Error-Code": "RevisionNotFound"})

    def _entry(self, path, file):
        if not isinstance(file, Large):
            return {"type": "file", "path": path, "size": len(file), "oid": blob_id(file)}
        lfs = {"oid": file.sha256, "size": file.size, "pointerSize": 134}
        entry = {"type": "file", "path": path, "size": file.size, "lfs": lfs}
        xet = {"xetHash": file.sha256[::-1]} if self.has_xet else {}
        return entry | xet | {"oid": blob_id(file.sha256.encode())}

    @route("GET", "/api/whoami-v2")
    def whoami(self, request):
        self._authorise(request)
        return {"type": "user", "name": USER}

    @route("POST", "/api/repos/create")
    def create_repo(self, request):
        self._authorise(request, write=True)
        name = f"{request.json['organization'] or USER}/{request.json['name']}"
        if name in self.repos:
            return Reply({"error": "You already created it", "url": f"{self.url}/{name}"}, 409)
        self.create(name, private=request.json.get("visibility") == "private")
        return {"url": f"{self.url}/{name}"}

    @route("GET", f"/api/models/{_REPO}(?:/revision/(?P<revision>[^/]+))?")
    def info(self, request, repo, revision):
        commit = self._commit(request, repo, revision or "main")
        siblings = [{"rfilename": path} for path in commit.files]
        private = self.repos[repo].private
        return {"id": repo, "sha": commit.id, "private": private, "siblings": siblings}

    @route("GET", f"/api/models/{_REPO}/tree/(?P<revision>[^/]+)")
    def tree(self, request, repo, revision):
        files = self._commit(request, repo, revision).files
        folders = {path.rpartition("/")[0] for path in files} - {""}
        entries = [{"type": "directory", "path": path, "oid": "0" * 40} for path in folders]
        entries += [self._entry(path, file) for path, file in files.items()]
        recursive = request.query.get("recursive", "").lower() == "true"
        return [entry for entry in entries if recursive or "/" not in entry["path"]]

    @route("POST", f"/api/models/{_REPO}/paths-info/(?P<revision>[^/]+)")
    def paths_info(self, request, repo, revision):
        files = self._commit(request, repo, revision).files
        paths = parse_qs(request.body.decode())["paths"]
        return [self._entry(path, files[path]) for path in paths if path in files]

    @route("GET", f"/api/models/{_REPO}/commits/(?P<revision>[^/]+)")
    def history(self, request, repo, revision):
        commits = self._repo(request, repo).commits
        last = commits.index(self._commit(request, repo, revision))
        same = {"authors": [{"user": USER}], "date": "2026-01-01T00:00:00.000Z", "message": ""}
        return [{"id": commit.id, "title": commit.title, **same} for commit in commits[last::-1]]

    @route("GET|HEAD", f"/{_REPO}/resolve/(?P<revision>[^/]+)/(?P<path>.+)")
    def resolve(self, request, repo, revision, path):
        commit = self._commit(request, repo, revision)
        file, headers = commit.files.get(path), {"X-Repo-Commit": commit.id}
        if file is None:
            raise Refusal(404, "Entry not found", headers | {"X-Error-Code": "EntryNotFound"})
        if isinstance(file, Large):
            return Reply(self.objects[file.sha256], headers=headers | {"ETag": f'"{file.sha256}"'})
        return Reply(file, headers=headers | {"ETag": f'"{blob_id(file)}"'})

    @route("POST", "/api/validate-yaml")
    def validate_yaml(self, request):
        front_matter = re.match(r"---\r?\n(.*?)\n---", request.json["content"], re.DOTALL)
        try:
            yaml.safe_load(front_matter[1] if front_matter else "")
        except yaml.YAMLError as error:
            return Reply({"errors": [{"message": str(error)}]}, 400)
        return {"errors": [], "warnings": []}

    @route("POST", f"/api/models/{_REPO}/preupload/main")
    def preupload(self, request, repo):
        present = self._repo(request, repo, write=True).head.files
        ignored = request.json.get("gitIgnore") or present.get(".gitignore", b"").decode()

        def describe(path, size, sample):
            old = present.get(path)
            return {
                "path": path,
                "uploadMode": "lfs" if is_large(path, size) else "regular",
                "shouldIgnore": any(fnmatchcase(path, line) for line in ignored.splitlines()),
                "oid": old.sha256 if isinstance(old, Large) else (old and blob_id(old)) or None,
            }

        return {"files": [describe(**file) for file in request.json["files"]]}

    @route("POST", rf"/{_REPO}\.git/info/lfs/objects/batch")
    def lfs_batch(self, request, repo):
        stored, objects = self._repo(request, repo, write=True).objects, request.json["objects"]
        for each in objects:
            if each["oid"] not in stored:
                each["actions"] = {"upload": {"href": f"{self.url}/storage/{repo}/{each['oid']}"}}
        return {"objects": objects}

    @route("PUT", rf"/storage/{_REPO}/(?P<sha256>\w+)")
    def upload(self, request, repo, sha256):
        if self._store(self.repos[repo], ".bin", request.body).sha256 != sha256:
            raise Refusal(400, "The bytes do not match their hash")
        return {}

    @route("POST", f"/api/models/{_REPO}/lfs-files/duplicate")
    def duplicate(self, request, repo):
        source = self._repo(request, repo)
        target = self._repo(request, request.json["target"]["name"], write=True)
        hashes = {file["sha256"] for file in request.json["files"]}
        copied = hashes & source.objects if self.copies_between_repos else set()
        target.objects |= copied
        return {"failed": [{"sha256": each, "error": "Cannot copy"} for each in hashes - copied]}

    def _apply(self, repo, files, key, value):
        if key == "file":
            files[value["path"]] = base64.b64decode(value["content"])
        elif key == "lfsFile" and value["oid"] in repo.objects:
            files[value["path"]] = Large(value["oid"], self.objects[value["oid"]].stat().st_size)
        elif key == "deletedFile" and value["path"] in files:
            del files[value["path"]]
        else:
            raise Refusal(400, f"Cannot apply {key} to {value['path']}")

    @route("POST", f"/api/models/{_REPO}/commit/main")
    def commit(self, request, repo):
        name, repo = repo, self._repo(request, repo, write=True)
        header, *lines = map(json.loads, request.body.splitlines())
        if header["value"].get("parentCommit", repo.head.id) != repo.head.id:
            raise Refusal(412, "A commit has happened since. Please refresh and try again.")
        files = dict(repo.head.files)
        for line in lines:
            self._apply(repo, files, **line)
        made = repo.make_commit(header["value"]["summary"], files)
        made.description = header["value"]["description"]
        (repo.pulls if "create_pr" in request.query else repo.commits).append(made)
        return {
            "commitUrl": f"{self.url}/{name}/commit/{made.id}",
            "commitOid": made.id,
            "pullRequestUrl": f"{self.url}/{name}/discussions/{len(repo.pulls)}",
        }
