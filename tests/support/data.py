"""Other projects' CRDs, manifests and recorded states. They are not in this repository."""

import functools
import os
from pathlib import Path

import pytest
import yaml

FOLDER = Path(os.environ["KTHENA_TEST_DATA"]) if os.environ.get("KTHENA_TEST_DATA") else None
needs_data = pytest.mark.skipif(FOLDER is None, reason="KTHENA_TEST_DATA is not set")


def files(pattern):
    return sorted(FOLDER.glob(pattern)) if FOLDER else []


@functools.cache
def real_crd(name):
    return yaml.load((FOLDER / "crds" / f"{name}.yaml").read_text(), yaml.CSafeLoader)
