"""Child processes that never outlive their parent."""

import signal
import socket
import subprocess
import sys
import time
from collections.abc import Callable, Mapping, Sequence
from contextlib import suppress
from pathlib import Path

from kthena.api.problems import UserError

# Runs the program in a process group of its own, and kills that group when standard input closes. The parent holds
# the other end, so this happens however the parent dies, SIGKILL included.
_TETHER = '{ (read _; kill -9 0) <&9 & } 9<&0; exec "$@" </dev/null'
_START_SECONDS = 90


def free_port() -> int:
    with socket.socket() as probe:
        probe.bind(("127.0.0.1", 0))
        port: int = probe.getsockname()[1]
        return port


class Process:
    def __init__(
        self,
        name: str,
        command: Sequence[str | Path],
        folder: Path,
        env: Mapping[str, str] | None = None,
        cwd: Path | None = None,
        pass_fds: Sequence[int] = (),
    ) -> None:
        self.name, self.command = name, command
        self.log = folder / f"{name}.log"
        with self.log.open("ab") as log:
            self._log_start = log.tell()
            self._child = subprocess.Popen(
                ["/bin/sh", "-c", _TETHER, name, *map(str, command)],
                stdin=subprocess.PIPE,
                stdout=log,
                stderr=log,
                cwd=cwd or folder,
                env=env,
                start_new_session=True,
                pass_fds=pass_fds,
            )

    @property
    def pid(self) -> int:
        return self._child.pid

    @property
    def exit_code(self) -> int | None:
        return self._child.poll()

    def output(self) -> str:
        with self.log.open("rb") as log:
            log.seek(self._log_start)
            return log.read().decode(errors="replace")

    def failure(self, what: str) -> UserError:
        return UserError(f"{self.name} {what}. Its last words:\n" + "\n".join(self.output().splitlines()[-15:]))

    def wait_until(self, started: Callable[[], object]) -> None:
        deadline = time.monotonic() + _START_SECONDS
        while not started():
            if self.exit_code is not None:
                raise self.failure(f"exited with code {self.exit_code}")
            if time.monotonic() > deadline:
                raise self.failure(f"did not start within {_START_SECONDS} s")
            time.sleep(0.05)

    def wait(self) -> None:
        """Gives it a few seconds to end."""
        with suppress(subprocess.TimeoutExpired):
            self._child.wait(10)

    def stop(self, *, kill: bool = False) -> int:
        """Asks it to stop, and insists after a few seconds. Gives its exit code."""
        self._child.send_signal(signal.SIGKILL if kill else signal.SIGTERM)
        self.wait()
        self._child.kill()
        assert self._child.stdin is not None
        self._child.stdin.close()
        return self._child.wait()


def kthena_command(*arguments: str | Path) -> list[str | Path]:
    # -P keeps the working directory from shadowing the installed package.
    return [sys.executable, "-P", "-m", "kthena", *arguments]
