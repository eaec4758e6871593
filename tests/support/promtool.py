"""Finds promtool, or unpacks Debian's into the cache, which needs no root. conda-forge's `prometheus` lacks it."""

import shutil
import tempfile
from pathlib import Path

from kthena.sandbox.binaries import cache_folder
from tests.support.programs import run


def find_promtool():
    cached = cache_folder() / "promtool"
    if found := shutil.which("promtool") or shutil.which(cached):
        return found
    assert shutil.which("apt-get"), "put promtool, which comes with Prometheus, on the PATH"
    cached.parent.mkdir(parents=True, exist_ok=True)
    with tempfile.TemporaryDirectory(dir=cached.parent) as name:
        folder = Path(name)
        (folder / "lists" / "partial").mkdir(parents=True)
        private = ["-o", f"Dir::State::Lists={folder}/lists", "-o", f"Dir::Cache={folder}"]
        run("apt-get", *private, "update")
        # It is a package of its own from Debian 13 on.
        package = "promtool" if run("apt-cache", *private, "search", "--names-only", "^promtool$") else "prometheus"
        run("apt-get", *private, "download", package, cwd=folder)
        run("dpkg-deb", "--extract", *folder.glob("*.deb"), folder / "root")
        return (folder / "root" / "usr" / "bin" / "promtool").replace(cached)
