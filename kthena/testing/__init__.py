"""Test a plugin with no cluster (`render`, `check_contract`), on a real API server (the `sandbox` fixture), or with
real pods and requests (the `real_sandbox` fixture).
"""

from importlib import import_module
from typing import TYPE_CHECKING, Any

from kthena.testing.offline import Rendered, check_contract, render
from kthena.testing.rejection import Rejected

if TYPE_CHECKING:
    from kthena.sandbox.api import wait_for
    from kthena.sandbox.cluster import Sandbox
    from kthena.sandbox.real.cluster import RealSandbox

__all__ = ["RealSandbox", "Rejected", "Rendered", "Sandbox", "check_contract", "render", "wait_for"]
_LAZY = {"wait_for": "api", "Sandbox": "cluster", "RealSandbox": "real.cluster"}


def __getattr__(name: str) -> Any:
    # pytest imports this package at every start, and most runs need no network library.
    if name not in _LAZY:
        raise AttributeError(name)
    return getattr(import_module(f"kthena.sandbox.{_LAZY[name]}"), name)
