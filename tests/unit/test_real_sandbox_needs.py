"""What `kthena sandbox --real` says when it cannot start."""

import os
import sys

import pytest

from kthena.api.problems import UserError
from kthena.sandbox.real import namespaces, programs
from tests.support.site import kthena


@pytest.mark.parametrize(
    ("flags", "message"),
    [
        (["--real", "--nodes=2"], "--nodes: counts simulated nodes"),
        (["--image=app.tar"], "--image: needs --real"),
        (["--real", "--image=absent.tar"], "--image absent.tar: no such file"),
    ],
)
def test_flags_that_cannot_work_are_refused_before_anything_starts(flags, message):
    done = kthena("sandbox", *flags)

    assert done.returncode == 1 and done.stderr.startswith(message)


@pytest.mark.skipif(sys.platform != "linux", reason="other systems are told to use Linux")
@pytest.mark.parametrize(("user", "more"), [(0, ""), (1000, " uidmap")])
def test_a_real_node_says_which_packages_are_missing(monkeypatch, tmp_path, user, more):
    for name in ("runc", "ip", "mount", "nsenter", "unshare"):
        (tmp_path / name).touch(0o755)
    monkeypatch.setattr(programs, "search_path", lambda: str(tmp_path))
    monkeypatch.setattr(programs, "_CNI_FOLDERS", [str(tmp_path)])
    monkeypatch.setattr(os, "geteuid", lambda: user)

    with pytest.raises(
        UserError, match=f"apt-get install containerd busybox-static{more} containernetworking-plugins$"
    ):
        programs.host_programs()


def test_a_user_with_no_subordinate_ids_is_told_how_to_get_them(monkeypatch, tmp_path):
    monkeypatch.setattr(os, "geteuid", lambda: 54321)
    monkeypatch.setenv("LOGNAME", "newcomer")

    with pytest.raises(UserError, match=r"gives newcomer no range(?s:.*)usermod --add-subuids"):
        namespaces.Namespaces({}, tmp_path).open(0, {})
