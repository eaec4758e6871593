"""examples/cpu-chat.yaml, unedited, with llama.cpp and the real model in an image of the name that it asks for."""

from itertools import pairwise

import yaml

from kthena import MODEL_SERVING, container
from tests.e2e import images, model
from tests.support.load import Load, ask
from tests.support.programs import PROJECT

EXAMPLE = PROJECT / "examples" / "cpu-chat.yaml"


def test_a_real_model_streams_through_the_gateway_before_during_and_after_a_rollout(site, tmp_path):
    _, manifest = yaml.safe_load_all(EXAMPLE.read_text())
    engine = container(manifest["spec"]["template"]["roles"][0]["entryTemplate"])
    flags = dict(pairwise(engine["args"]))
    repository = flags["--hf-repo"].partition(":")[0]
    site.box.load_image(image := images.build_llama_cpp(tmp_path, engine["image"], repository, model.convert(tmp_path)))
    image.unlink()

    site.kubectl("apply", "-f", EXAMPLE)
    url = site.chat_url("/smollm", "smollm")
    before, uids = ask(url, max_tokens=32), site.uids("smollm")

    alias = f"/spec/template/roles/0/entryTemplate/spec/containers/0/args/{engine['args'].index('--alias') + 1}"
    # Short answers, so that one pod on one core keeps up.
    with Load(url, timeout=90, max_tokens=1) as load:
        site.patch(MODEL_SERVING, "smollm", [{"op": "replace", "path": alias, "value": "smollm-next"}])
        site.until(lambda: not uids.items() & site.uids("smollm").items(), "the old pods to be gone", "smollm")
        site.available("smollm")
    after = ask(url, max_tokens=32)

    print(f"real model: {dict(load.verdicts)}")
    assert not load.failures and {answer.model for answer in load.answers} == {"smollm", "smollm-next"}
    assert site.events("DrainTimedOut") == site.events("PluginFailed") == []
    assert (before.verdict, before.model, after.verdict, after.model) == ("whole", "smollm", "whole", "smollm-next")
    assert "Paris" in before.text and "Paris" in after.text and len(after.pieces) > 3
    assert len(uids) == len(site.uids("smollm")) == 2 and not uids.items() & site.uids("smollm").items()
