"""Writes container images from local files, in the format of `docker save`."""

import hashlib
import io
import json
import os
import platform
import re
import subprocess
import tarfile
import tempfile
from collections.abc import Callable, Sequence
from pathlib import Path

from kthena.k8s.objects import Object

BUSYBOX = "sandbox.kthena.io/busybox:1"
_ARCHITECTURES = {"x86_64": "amd64", "aarch64": "arm64"}


def write_image(
    path: Path, name: str, fill: Callable[[tarfile.TarFile], None], config: Object, aliases: Sequence[str] = ()
) -> Path:
    """`fill` adds the files of the image's one layer. `config` has its `Entrypoint`, `Env` and so on."""
    with tempfile.NamedTemporaryFile(dir=path.parent) as layer, tarfile.open(path, "w") as image:
        with tarfile.open(fileobj=layer, mode="w") as files:
            fill(files)
        layer.seek(0)
        digest = hashlib.file_digest(layer, "sha256").hexdigest()
        image.add(layer.name, "layer.tar")
        description = {
            "architecture": _ARCHITECTURES.get(platform.machine(), platform.machine()),
            "os": "linux",
            "config": config,
            "rootfs": {"type": "layers", "diff_ids": [f"sha256:{digest}"]},
        }
        add_text(image, "config.json", json.dumps(description))
        manifest = {"Config": "config.json", "RepoTags": [name, *aliases], "Layers": ["layer.tar"]}
        add_text(image, "manifest.json", json.dumps([manifest]))
    return path


def add_text(archive: tarfile.TarFile, name: str, text: str) -> None:
    entry = tarfile.TarInfo(name)
    entry.size = len(text.encode())
    archive.addfile(entry, io.BytesIO(text.encode()))


def add_program(files: tarfile.TarFile, program: Path, name: str) -> None:
    """Adds it under that name, and the shared libraries that it needs where they are on this machine."""
    files.add(program.resolve(), name)
    add_libraries(files, [program])


def add_libraries(files: tarfile.TarFile, users: Sequence[Path]) -> None:
    # ldd fails for a static program, and lists nothing.
    listed = subprocess.run(["ldd", *users], capture_output=True, text=True).stdout
    for library in sorted({os.path.normpath(each) for each in re.findall(r"(/.+) \(0x", listed)}):
        files.add(Path(library).resolve(), library)


def add_busybox(files: tarfile.TarFile, busybox: Path) -> None:
    """A shell and the usual commands in /bin, and /tmp."""
    add_program(files, busybox, "bin/busybox")
    for command in sorted({*subprocess.check_output([busybox, "--list"], text=True).split()} - {"busybox"}):
        link = tarfile.TarInfo(f"bin/{command}")
        link.type, link.linkname = tarfile.SYMTYPE, "busybox"
        files.addfile(link)
    folder = tarfile.TarInfo("tmp")
    folder.type, folder.mode = tarfile.DIRTYPE, 0o1777
    files.addfile(folder)


def busybox_image(path: Path, busybox: Path) -> Path:
    """It sleeps unless it is given a command, so it also serves as every pod's pause container."""
    config = {"Cmd": ["sleep", "2147483647"], "Env": ["PATH=/bin"]}
    return write_image(path, BUSYBOX, lambda files: add_busybox(files, busybox), config)
