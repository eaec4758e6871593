"""Writes kubeconfigs for the sandbox, and asks both real kubectl and our client what they make of them."""

import json
import subprocess

import yaml

from kthena.cli.connection import connected
from kthena.sandbox.control_plane import ADMIN

REVIEW = {"apiVersion": "authentication.k8s.io/v1", "kind": "SelfSubjectReview"}


class Kubeconfigs:
    """`where` is `kubeconfig`, `context` and `server`, as both programs' flags have them."""

    def __init__(self, box, folder, monkeypatch):
        self.box, self.folder, self.tokens, self._monkeypatch = box, folder, box.plane.tokens, monkeypatch
        monkeypatch.setenv("HOME", str(folder))
        for name in ("KUBECONFIG", "KUBERNETES_SERVICE_HOST", "KUBERNETES_MASTER"):
            monkeypatch.delenv(name, raising=False)
        monkeypatch.chdir(folder)

    def config(self, user=None, cluster=None, *, name="one", **context):
        """A context, a cluster and a user, all of that name."""
        cluster = {"server": self.box.plane.server, "certificate-authority": str(self.box.plane.certificate)} | (
            cluster or {}
        )
        return {
            "current-context": name,
            "clusters": [{"name": name, "cluster": cluster}],
            "users": [{"name": name, "user": user or {"token": self.tokens[ADMIN]}}],
            "contexts": [{"name": name, "context": {"cluster": name, "user": name, **context}}],
        }

    def write(self, name, content):
        path = self.folder / name
        path.parent.mkdir(parents=True, exist_ok=True)
        path.write_text(content if isinstance(content, str) else yaml.safe_dump(content))
        return path

    def use(self, *arguments, **options):
        """Writes the default kubeconfig."""
        self.write(".kube/config", self.config(*arguments, **options))

    def search(self, *names):
        self._monkeypatch.setenv("KUBECONFIG", ":".join(names))

    def kubectl(self, *arguments, stdin=subprocess.DEVNULL, **where):
        command = [self.box.kubectl, *arguments, "-ojson", *(f"--{flag}={value}" for flag, value in where.items())]
        return subprocess.run(command, stdin=stdin, capture_output=True, text=True, timeout=60)

    def ours(self, kubeconfig=None, context=None, server=None):
        """The user as the server sees it, and the namespace."""

        async def ask(client, namespace):
            answer = await client.request("POST", "/apis/authentication.k8s.io/v1/selfsubjectreviews", REVIEW)
            return answer["status"]["userInfo"], namespace

        return connected(ask, kubeconfig, context, server=server)

    def agreed_user(self, **where):
        theirs = self.kubectl("auth", "whoami", **where)
        assert theirs.returncode == 0, theirs.stderr
        user, _ = self.ours(**where)
        assert user == json.loads(theirs.stdout)["status"]["userInfo"]
        return user

    def agreed_namespace(self, **where):
        (context,) = json.loads(self.kubectl("config", "view", "--minify", **where).stdout)["contexts"]
        _, namespace = self.ours(**where)
        assert namespace == context["context"].get("namespace", "default")
        return namespace
