from pathlib import Path

import pytest
import yaml

from kthena.testing import Rejected, check_contract, render

EXAMPLE = Path(__file__).with_name("example.yaml")


def manifest(config, **pod):
    serving = yaml.safe_load(EXAMPLE.read_text())
    serving["spec"]["plugins"][0]["config"] = config
    serving["spec"]["template"]["roles"][0]["entryTemplate"]["spec"] |= pod
    return serving


def env(container):
    return {each["name"]: each["value"] for each in container["env"] if each["name"].startswith("HF_")}


def test_the_engine_caches_on_the_node():
    spec = check_contract(EXAMPLE).pods[0]["spec"]

    assert spec["volumes"][0]["hostPath"] == {"path": "/mnt/nvme/models", "type": "DirectoryOrCreate"}
    assert spec["containers"][0]["volumeMounts"] == [{"name": "model-cache", "mountPath": "/var/cache/models"}]
    assert env(spec["containers"][0]) == {"HF_HUB_CACHE": "/var/cache/models"}


def test_a_read_only_claim_turns_downloads_off():
    spec = check_contract(manifest({"claimName": "weights", "readOnly": True})).pods[0]["spec"]

    assert spec["volumes"] == [{"name": "model-cache", "persistentVolumeClaim": {"claimName": "weights"}}]
    assert spec["containers"][0]["volumeMounts"][0]["readOnly"] is True
    assert env(spec["containers"][0])["HF_HUB_OFFLINE"] == "1"


def test_a_fetcher_shares_the_cache_and_a_sidecar_does_not():
    inits = [
        {"name": "fetch", "image": "fetch", "env": [{"name": "HF_HUB_CACHE", "value": "/var/cache/models/mine"}]},
        {"name": "proxy", "image": "proxy", "restartPolicy": "Always"},
    ]
    fetch, proxy = check_contract(manifest({"hostPath": "/m"}, initContainers=inits)).pods[0]["spec"]["initContainers"]

    assert fetch["volumeMounts"][0]["name"] == "model-cache"
    assert env(fetch) == {"HF_HUB_CACHE": "/var/cache/models/mine"}
    assert "volumeMounts" not in proxy


@pytest.mark.parametrize(
    ("config", "message"),
    [
        ({}, "give either hostPath or claimName"),
        ({"hostPath": "/m", "claimName": "m"}, "give either hostPath or claimName"),
        ({"hostPath": "models"}, "config.hostPath"),
        ({"hostPath": "/m", "container": "engin"}, "did you mean 'engine'"),
    ],
)
def test_bad_config_is_refused(config, message):
    with pytest.raises(Rejected, match=message):
        render(manifest(config))
