import copy
import re
from pathlib import Path

import pytest
import yaml

from kthena.testing import Rejected, check_contract

EXAMPLE = Path(__file__).with_name("example.yaml")


def manifest(**engine):
    serving = yaml.safe_load(EXAMPLE.read_text())
    serving["spec"]["template"]["roles"][0]["entryTemplate"]["spec"]["containers"][0] |= engine
    return serving


def revision(serving):
    return check_contract(serving).status["updateRevision"]


@pytest.mark.parametrize(
    ("image", "words"),
    [
        ("vllm/vllm-openai:v0.11.0", "v0-11-0"),
        ("registry.example.com:5000/engine:_Nightly_CU128", "nightly-cu128"),
        ("engine:v2@sha256:" + "ab" * 32, "v2"),
        ("engine@sha256:" + "ab" * 32, "sha256-abababa"),
        ("engine:" + "1234." * 20, "1234-1234-1234-1234"),
    ],
)
def test_the_name_shows_the_tag(image, words):
    assert re.fullmatch(f"{words}-[0-9a-f]{{6}}", revision(manifest(image=image)))


def test_with_no_tag_the_default_hasher_answers():
    assert re.fullmatch("[0-9a-f]{10}", revision(manifest(image="registry.example.com:5000/engine")))


def test_two_revisions_of_one_image_have_different_names():
    assert revision(manifest(args=["--a"])) != revision(manifest(args=["--b"]))


def test_the_role_can_be_chosen():
    serving = manifest(image="engine:two")
    roles = serving["spec"]["template"]["roles"]
    roles.append(copy.deepcopy(roles[0]) | {"name": "router"})
    roles[1]["entryTemplate"]["spec"]["containers"][0]["image"] = "router:one"
    assert revision(serving).startswith("one-")

    serving["spec"]["plugins"][0]["config"] = {"role": "server"}
    assert revision(serving).startswith("two-")

    serving["spec"]["plugins"][0]["config"] = {"role": "decode"}
    with pytest.raises(Rejected, match="'decode' names no role"):
        revision(serving)
