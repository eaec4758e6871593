"""Test a plugin with no cluster (`render`, `check_contract`), or on a real API server (the `sandbox` fixture)."""

from typing import TYPE_CHECKING, Any

from kthena.testing.offline import Rejected, Rendered, check_contract, render

if TYPE_CHECKING:
    from kthena.sandbox.api import wait_for
    from kthena.sandbox.cluster import Sandbox

__all__ = ["Rejected", "Rendered", "Sandbox", "check_contract", "render", "wait_for"]


def __getattr__(name: str) -> Any:
    # pytest imports this package at every start, and most runs need no network library.
    if name not in ("Sandbox", "wait_for"):
        raise AttributeError(name)
    from kthena.sandbox import cluster

    return getattr(cluster, name)
