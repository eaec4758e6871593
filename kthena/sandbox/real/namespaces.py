"""The Linux namespaces that hold a real node, and the ways into them."""

import getpass
import json
import os
import re
import socket
import subprocess
import sys
from collections.abc import Mapping
from contextlib import ExitStack
from pathlib import Path

from kthena.api.problems import UserError
from kthena.sandbox.processes import Process
from kthena.sandbox.real import init
from kthena.sandbox.real.programs import search_path

# Images use ids up to 65534, for `nobody`.
_IDS = 65536
# Root maps each id to itself, to read every user's files. Not all 2**32: runc would take that for no namespace.
_IDS_FOR_ROOT = 2**31
# A program gains the namespace's capabilities when it starts as root there, so it must wait for the ids.
_AWAIT_IDS = 'until grep -q . /proc/self/gid_map; do sleep 0.02; done; exec "$@"'
_NO_RIGHT = (
    "\nIt needs the right to create user namespaces and to mount in them. "
    "Run it as root; a container must be privileged."
)
_ISOLATION = ("--mount", "--net", "--uts", "--ipc", "--pid", "--fork", "--mount-proc", "--kill-child")


class Namespaces:
    """User, mount, pid, network, UTS and IPC namespaces. Inside, the host's files are read-only."""

    def __init__(self, programs: Mapping[str, Path], folder: Path) -> None:
        for path in (folder, *programs.values()):
            if hidden := next((each for each in init.PRIVATE_FOLDERS if path.resolve().is_relative_to(each)), None):
                raise UserError(
                    f"{path}: a real node has a {hidden} of its own, and would not see this. "
                    "Set TMPDIR and XDG_CACHE_HOME to folders elsewhere."
                )
        self._programs, self._folder = programs, folder
        # For the node's programs. /tmp is read-only in there.
        self.env = {"PATH": search_path(), "TMPDIR": "/run"}

    def open(self, api_port: int, relays: Mapping[socket.socket, int]) -> Process:
        """`relays` maps listening sockets of the host to ports on the loopback inside."""
        maps = {kind: _id_map(kind, own) for kind, own in (("uid", os.geteuid()), ("gid", os.getegid()))}
        self._lifeline, theirs = socket.socketpair()
        listeners = [(listener.fileno(), port) for listener, port in relays.items()]
        settings = json.dumps({"lifeline": theirs.fileno(), "api_port": api_port, "listeners": listeners})
        unshare = self._programs["unshare"]
        command: list[str | Path] = [unshare, "--user", "/bin/sh", "-c", _AWAIT_IDS, "sh", unshare, *_ISOLATION]
        command += [sys.executable, "-I", init.__file__, settings]
        with theirs:
            descriptors = [each.fileno() for each in (theirs, *relays)]
            holder = self._holder = Process("namespaces", command, self._folder, self.env, pass_fds=descriptors)
        with ExitStack() as on_failure:
            on_failure.callback(self._lifeline.close)
            on_failure.callback(holder.stop, kill=True)
            try:
                holder.wait_until(lambda: _user_namespace(holder.pid) not in (None, _user_namespace(os.getpid())))
                for kind, ranges in maps.items():
                    self._map_ids(kind, ranges)
                holder.wait_until(lambda: init.READY in holder.output())
            except (UserError, OSError) as error:
                advice = _NO_RIGHT if re.search("not permitted|unshare failed", str(error)) else ""
                raise UserError(f"Cannot set up the real node: {error}{advice}") from None
            on_failure.pop_all()
        return holder

    def close(self) -> None:
        """Returns once every process inside has ended: `unshare` outlives process 1, and that all the others."""
        self._lifeline.close()
        self._holder.wait()

    def _map_ids(self, kind: str, ranges: list[str]) -> None:
        if os.geteuid() == 0:
            Path(f"/proc/{self._holder.pid}/{kind}_map").write_text("\n".join(ranges))
            return
        command = [str(self._programs[f"new{kind}map"]), str(self._holder.pid), *" ".join(ranges).split()]
        done = subprocess.run(command, capture_output=True, text=True)
        if done.returncode:
            raise UserError(done.stderr.strip())

    @property
    def enter_network(self) -> list[str | Path]:
        """Put before a command, runs it on the node's network but with the host's files, and as the same process."""
        # No proxy can be reached from there.
        return [*self._nsenter, "env", "NO_PROXY=*", "no_proxy=*"]

    @property
    def enter(self) -> list[str | Path]:
        """Put before a command, runs it in all the namespaces."""
        return [*self._nsenter, "--mount", "--uts", "--ipc", f"--pid=/proc/{self._holder.pid}/ns/pid_for_children"]

    @property
    def _nsenter(self) -> list[str | Path]:
        return [self._programs["nsenter"], f"--target={self._holder.pid}", "--user", "--net"]


def _user_namespace(pid: int) -> str | None:
    try:
        return os.readlink(f"/proc/{pid}/ns/user")
    except OSError:
        return None


def _id_map(kind: str, own: int) -> list[str]:
    """Lines of `inside outside count`. Root inside is the user outside, who can so reach the sandbox's files."""
    if os.geteuid() == 0:
        return [f"0 0 {_IDS_FOR_ROOT}"]
    path, user = Path(f"/etc/sub{kind}"), getpass.getuser()
    for line in path.read_text().splitlines() if path.exists() else ():
        match line.split(":"):
            case [owner, first, count] if owner in (user, str(os.geteuid())) and int(count) >= _IDS:
                return [f"0 {own} 1", f"1 {first} {_IDS}"]
    raise UserError(
        f"{path} gives {user} no range of {_IDS} ids, which a real node's containers need. Run this as root, or:\n"
        f"  sudo usermod --add-sub{kind}s 200000-265535 {user}"
    )
