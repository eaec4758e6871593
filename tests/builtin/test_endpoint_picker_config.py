"""Where the picker's own config comes from, and how it is migrated."""

import pytest
import yaml

from kthena import container, load_yaml
from kthena.k8s.kinds import CONFIG_MAP
from kthena.testing import Rejected, render
from plugins_builtin.endpoint_picker import scheduling
from plugins_builtin.endpoint_picker.scheduling import migrate
from tests.builtin.serving_bench import DEPLOYMENT, PICKER, Bench, other, picker, split_roles
from tests.support.specs import serving


def config_flags(deployment):
    picking = container(deployment["spec"]["template"])
    words = picking["command"] + picking["args"]
    return [(word, words[at + 1]) for at, word in enumerate(words) if word.lstrip("-").startswith("config")]


def rendered(*roles, objects=(), **config):
    return config_flags(render(serving(*roles, plugins=[picker(**config)]), objects=objects).get("Deployment", PICKER))


def main(**fields):
    return {"spec": {"containers": [{"name": "main", **fields}]}}


def test_the_default_configs():
    def summary(*roles):
        ((_, text),) = rendered(*roles)
        config = yaml.safe_load(text)
        assert (config["apiVersion"], config["kind"]) == (
            "inference.networking.x-k8s.io/v1alpha1",
            "EndpointPickerConfig",
        )
        profiles = {
            profile["name"]: [(each["pluginRef"], each.get("weight")) for each in profile["plugins"]]
            for profile in config["schedulingProfiles"]
        }
        return " ".join(each["type"] for each in config["plugins"]), profiles, config["plugins"][-1].get("parameters")

    scorers = [("queue-scorer", 2), ("prefix-cache-scorer", 3), ("max-score-picker", None)]
    assert summary() == (
        "single-profile-handler queue-scorer prefix-cache-scorer max-score-picker",
        {"default": scorers},
        None,
    )
    assert summary(*split_roles()) == (
        "prefill-header-handler prefill-filter decode-filter queue-scorer prefix-cache-scorer max-score-picker "
        "always-disagg-pd-decider pd-profile-handler",
        {"prefill": [("prefill-filter", None), *scorers], "decode": [("decode-filter", None), *scorers]},
        {"deciderPluginName": "always-disagg-pd-decider"},
    )


@pytest.mark.parametrize(
    ("written", "flag"),
    [
        ({"args": ["--config-file", "own"]}, "--config-file"),
        ({"args": ["-configFile=own"]}, "--configFile"),
        ({"args": ["--config-text=own"]}, "--config-text"),
        ({"command": ["/epp", "-configText"], "args": ["own"]}, "--configText"),
    ],
)
def test_config_wins_over_a_flag_in_the_template_which_wins_over_the_default(written, flag):
    assert rendered(template=main(**written)) == [(flag, "own")]
    assert rendered(template=main(**written), config={"inline": "a: 1"}) == [("--config-text", "a: 1")]


def test_a_flag_with_no_value_is_no_config():
    assert rendered(template=main(args=["--config-text"])) == rendered()


def test_an_inline_mapping_means_the_same_to_gos_yaml():
    inline = {"strings": ["n", "Y", "1e3", "0o7", "42", "on"], "numbers": [1000, -1, 0.5], "plain": "name"}

    ((_, text),) = rendered(config={"inline": inline})

    assert load_yaml(text, "config") == yaml.safe_load(text) == inline
    assert all(f"'{each}'" in text for each in inline["strings"]) and "!" not in text


def test_a_config_map_is_looked_for_here_and_then_if_shared_in_the_controllers_namespace():
    def text(name, *namespaces, **ref):
        objects = [other(CONFIG_MAP, name, each, data={"epp": each, "alt": "other"}) for each in namespaces]
        return rendered(config={"ref": {"name": name, **ref}}, objects=objects)[0][1]

    assert text("mine", "default") == "default"
    assert text("mine", "default", key="alt") == "other"
    assert text("config-scheduler-a", "kthena-system", "default") == "default"
    assert text("config-scheduler-a", "kthena-system") == "kthena-system"
    with pytest.raises(Rejected, match=r"there is no ConfigMap private in default$"):
        text("private", "kthena-system")
    with pytest.raises(Rejected, match="ConfigMap default/mine has nothing under 'nope'"):
        text("mine", "default", key="nope")


def test_a_running_default_outlives_a_new_release_but_not_an_edit(monkeypatch):
    bench = Bench()

    def text(*roles, **config):
        return config_flags(bench.up(serving(*roles, plugins=[picker(**config)])).get(DEPLOYMENT, PICKER))[0][1]

    first = text()
    monkeypatch.setattr(scheduling, "default_text", lambda split: f"split: {split}")
    assert text() == text(replicas=2) == first
    assert text(*split_roles()) == "split: True"
    assert text(config={"inline": first}) == first
    assert text() == "split: False"

    pod = bench.get(DEPLOYMENT, PICKER)["spec"]["template"]
    container(pod)["args"][-1] = "edited: by hand"
    bench.patch(DEPLOYMENT, PICKER, spec={"template": pod})
    assert text() == "split: False"


PRECISE, APPROXIMATE = "precise-prefix-cache-scorer", "prefix-cache-scorer"
SOCKET = {"modelName": "base", "uds": {"socketFile": "/tmp/tokenizer/tokenizer-uds.socket"}}
NESTED = {"indexerConfig": {"tokenProcessorConfig": {"blockSize": 64}}}


@pytest.mark.parametrize(
    ("kind", "tokenizer", "before", "added"),
    [
        (PRECISE, True, None, {"indexerConfig": {"tokenizersPoolConfig": SOCKET}}),
        (
            PRECISE,
            True,
            {"indexerConfig": {"tokenizersPoolConfig": {"modelName": "mine", "uds": 3, "workersCount": 2}}},
            {"indexerConfig": {"tokenizersPoolConfig": SOCKET | {"workersCount": 2}}},
        ),
        (PRECISE, False, NESTED, {"tokenProcessorConfig": {"blockSize": 64}}),
        (PRECISE, False, NESTED | {"tokenProcessorConfig": {"blockSize": 16}}, {}),
        (APPROXIMATE, False, {"blockSize": 64}, {"blockSizeTokens": 64}),
        (APPROXIMATE, True, {"blockSize": 64, "blockSizeTokens": 16}, {}),
        ("queue-scorer", True, {"blockSize": 64} | NESTED, {}),
    ],
)
def test_migrations_add_what_is_missing_once(kind, tokenizer, before, added):
    text = yaml.safe_dump({"plugins": [{"type": kind, "parameters": before}]}) + "# kept if nothing changes\n"

    after = migrate(text, tokenizer=tokenizer)

    assert yaml.safe_load(after)["plugins"][0]["parameters"] == (before or {}) | added
    assert (after == text) == (not added)
    assert migrate(after, tokenizer=tokenizer) == after


@pytest.mark.parametrize("text", ["- a", "plain", "a: [", "plugins: 3", "plugins: [3, null]", "&a [*a]", "[" * 2000])
def test_text_that_is_no_config_passes_unchanged(text):
    assert migrate(text, tokenizer=True) == text


def test_a_config_in_the_template_is_migrated_too():
    written = main(args=[f"--config-text=plugins: [{{type: {PRECISE}}}]"])

    assert "tokenizer-uds.socket" in rendered(template=written, model="pvc://models")[0][1]
    assert "tokenizer-uds.socket" not in rendered(template=written)[0][1]
