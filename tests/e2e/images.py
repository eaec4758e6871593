"""The images that the tests run, made from files on this machine, since the node can pull none."""

import sys
import sysconfig
from pathlib import Path

from kthena.sandbox.binaries import fetch
from kthena.sandbox.real.images import add_busybox, add_libraries, add_program, add_text, write_image
from kthena.sandbox.real.programs import host_programs
from tests.support.programs import build_wheel, copy_source, run

KTHENA = "sandbox.kthena.io/kthena:test"
SAME_AS_KTHENA = "sandbox.kthena.io/kthena:again"
LLAMA_CPP_BUILD = 9222
_NOT_NEEDED = {"site-packages", "test", "idlelib", "ensurepip"}


def build_kthena(folder):
    """As the Dockerfile makes it, but on this machine's Python in place of the base image."""
    packages, python = folder / "packages", Path(sys.executable).resolve()
    run(sys.executable, "-m", "pip", "install", "--target", packages, build_wheel(copy_source(folder), folder))
    library = Path(sysconfig.get_path("stdlib"))

    def fill(files):
        add_busybox(files, host_programs()["busybox"])
        add_program(files, python, str(python.with_name("python")))
        for each in library.iterdir():
            if each.name not in _NOT_NEEDED and not each.name.startswith("config-"):
                files.add(each, filter=lambda entry: None if ".opt-" in entry.name else entry)
        files.add(packages, "opt/kthena")
        add_libraries(files, [*library.glob("lib-dynload/*.so"), *packages.rglob("*.so")])

    environment = [f"PATH={python.parent}:/bin", "PYTHONPATH=/opt/kthena"]
    config = {"Entrypoint": ["python", "-m", "kthena"], "Cmd": ["run"], "User": "65532", "Env": environment}
    return write_image(folder / "image.tar", KTHENA, fill, config, aliases=[SAME_AS_KTHENA])


def build_llama_cpp(folder, name, repository, model):
    """conda-forge's llama-server, with the model where `--hf-repo` would have downloaded it."""
    server = fetch(f"llama.cpp-{LLAMA_CPP_BUILD}", (f"llama.cpp =={LLAMA_CPP_BUILD} cpu_*",)) / "llama-server"
    cache, commit = f"models/models--{repository.replace('/', '--')}", "0" * 40

    def fill(files):
        add_program(files, server, str(server))
        # MKL chooses these by the processor, as it runs, so ldd does not list them.
        for pattern in ("core", "intel_lp64", "sequential", "def", "mc3", "avx*"):
            for each in server.parents[1].glob(f"lib/libmkl_{pattern}.so.*"):
                files.add(each)
        add_text(files, f"{cache}/refs/main", commit)
        files.add(model, f"{cache}/snapshots/{commit}/{model.name}")

    environment = ["LLAMA_CACHE=/models", "LLAMA_OFFLINE=1", "MKL_THREADING_LAYER=SEQUENTIAL"]
    return write_image(folder / "llama-cpp.tar", name, fill, {"Entrypoint": [str(server)], "Env": environment})
