"""Runs `kthena` in this process, which is much quicker than starting one."""

import io
import json
import sys
from contextlib import redirect_stderr, redirect_stdout
from typing import NamedTuple
from unittest import mock

from kthena.cli import main


class Result(NamedTuple):
    code: int
    out: str
    err: str

    @property
    def json(self):
        assert self.out, self.err
        return json.loads(self.out)

    @property
    def errors(self):
        assert (self.code, self.out) == (1, "")
        return self.err.splitlines()


def kthena(*arguments, stdin=b""):
    """`stdin` is bytes, text or a manifest. Whatever would be a traceback is raised."""
    stdin = json.dumps(stdin) if isinstance(stdin, dict) else stdin
    stream = io.TextIOWrapper(io.BytesIO(stdin.encode() if isinstance(stdin, str) else stdin))
    out, err, code = io.StringIO(), io.StringIO(), 0
    patched = mock.patch.multiple(sys, argv=["kthena", *map(str, arguments)], stdin=stream, path=[*sys.path])
    with patched, redirect_stdout(out), redirect_stderr(err):
        try:
            main()
        except SystemExit as stop:
            code = stop.code
    return Result(code, out.getvalue(), err.getvalue())


def diff(folder, old, new, *flags):
    """`kthena diff` of two manifests."""
    for name, manifest in (("old", old), ("new", new)):
        (folder / name).write_text(json.dumps(manifest))
    result = kthena("diff", folder / "old", folder / "new", *flags)
    assert result.out, result.err
    return result
