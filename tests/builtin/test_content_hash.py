import hashlib
import json

from kthena import Label
from kthena.testing import check_contract, render
from plugins_builtin.content_hash import ContentHash
from tests.support.specs import role, serving, template


def revision(*roles, **spec):
    return render(serving(*roles, **spec)).status["updateRevision"]


def test_it_gives_the_start_of_the_sha_256():
    assert ContentHash().revision_hash(b"abc") == "ba7816bf8f"


def test_by_default_a_revision_is_named_after_its_stored_data():
    rendered = check_contract(serving())

    (stored,) = rendered.of_kind("ControllerRevision")
    digest = hashlib.sha256(json.dumps(stored["data"], sort_keys=True, separators=(",", ":")).encode()).hexdigest()
    assert stored["metadata"]["name"] == f"llm-{digest[:10]}"
    assert rendered.pods[0]["metadata"]["labels"][Label.REVISION] == digest[:10]


def test_the_name_follows_the_templates_and_not_the_counts_or_the_order():
    name = revision(role("a"), role("b"))

    assert revision(role("b", replicas=2), role("a"), replicas=2, name="other") == name
    assert revision(role("a"), role("b", pod=template("app:v2"))) != name
