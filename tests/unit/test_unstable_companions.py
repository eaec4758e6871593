"""A companion that differs on each call can never be in sync. Each offline check must end, and name its plugin."""

import pytest

from kthena import Plugin, hookimpl
from kthena.offline.render import check_fully
from kthena.plugins.cluster import StaticSource
from kthena.plugins.registry import Registry
from kthena.testing import check_contract
from tests.support.plugins import CONFIG_MAP
from tests.support.specs import plugin, serving
from tests.unit.command_line import kthena

CALLS = []
MAX_CALLS = 1000


class Fickle(Plugin):
    writes = (CONFIG_MAP,)
    varies: str

    @hookimpl
    def serving_companions(self):
        CALLS.append(None)
        # Settling down lets a check that would loop for ever end, so that its test can fail.
        values = {"name": "notes", "data": "same"} | {self.varies: f"call-{min(len(CALLS), MAX_CALLS)}"}
        metadata, data = {"name": values["name"]}, {"key": values["data"]}
        return [{"apiVersion": "v1", "kind": "ConfigMap", "metadata": metadata, "data": data}]


def validate(manifest):
    return kthena("validate", "-", f"--plugin=moody={__name__}:Fickle", stdin=manifest).err


def contract(manifest):
    try:
        check_contract(manifest, {"moody": Fickle})
    except AssertionError as error:
        return str(error)
    return ""


def webhook(manifest):
    return "; ".join(map(str, check_fully(manifest, Registry({"moody": Fickle}), StaticSource())))


@pytest.mark.parametrize("varies", ["data", "name"])
@pytest.mark.parametrize("complaint_of", [validate, contract, webhook])
def test_the_check_ends_with_an_error_that_names_the_plugin(complaint_of, varies):
    CALLS.clear()

    complaint = complaint_of(serving(plugins=[plugin("moody", varies=varies)]))

    assert 1 < len(CALLS) < MAX_CALLS, "it would loop for ever"
    assert "moody" in complaint
