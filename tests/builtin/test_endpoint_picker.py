"""The picker's objects and the model pods, in memory."""

import json

import pytest

from kthena import Label, container
from kthena.testing import Rejected, check_contract, render
from plugins_builtin.endpoint_picker import EndpointPicker
from plugins_builtin.routing.names import child_name
from tests.builtin.serving_bench import (
    ALPHA_POOL,
    DEPLOYMENT,
    PICKER,
    POOL,
    SHARED_POOL,
    Bench,
    hold,
    picker,
    route,
    split_roles,
    verdict,
)
from tests.support.site import SERVICE
from tests.support.specs import plugin, role, serving, template

OLD_SIDECAR = "ghcr.io/llm-d/llm-d-routing-sidecar:v0.7.1"
TOKENIZER_FILES = {"tokenizer.json", "tokenizer.model", "chat_template.jinja"}
ELECTION = "--ha-enable-leader-election"


def pod_of(**config):
    return render(serving(plugins=[picker(**config)])).get("Deployment", PICKER)["spec"]["template"]


def main(**fields):
    return {"spec": {"containers": [{"name": "main", **fields}]}}


def by_name(items):
    return {each["name"]: each for each in items}


@pytest.mark.parametrize(
    ("parent_name", "suffix", "name"),
    [
        ("a" * 56, "-epp-sa", "a" * 56 + "-epp-sa"),
        ("a" * 57, "-epp-sa", "a" * 24 + "652b906d60af96844ebd21b674f35e93-epp-sa"),
        (
            "deepseek-r1-distill-llama-70b-production-eu",
            "-kserve-router-scheduler",
            "deepsee6aeb02caee4a9b446e10ee9e7e4e0fd2-kserve-router-scheduler",
        ),
        (
            "team-a",
            "-deepseek-r1-distill-llama-70b-production-eu-west-epp-auth-rb",
            "team-ac89aaf2c84ccbcfc0884cc070aabfec1-deepseek-r1-distill-llam",
        ),
    ],
)
def test_long_names_are_hashed_as_kserve_does(parent_name, suffix, name):
    assert child_name(parent_name, suffix) == name


def test_with_the_longest_name_every_object_has_a_name_that_fits_and_references_hold():
    plugins = [picker(), route(), plugin("model-route"), plugin("progressive-rollout")]
    made = render(serving(*split_roles(), name="m" * 49, plugins=plugins))

    names = {(each["kind"], each["metadata"]["name"]) for each in made.objects if each["kind"] != "ConfigMap"}
    assert max(len(name) for _, name in names) == 63
    (http_route,), (deployment,) = made.of_kind("HTTPRoute"), made.of_kind("Deployment")
    targets = {(each["kind"], each["name"]) for rule in http_route["spec"]["rules"] for each in rule["backendRefs"]}
    arguments = container(deployment["spec"]["template"])["args"]
    assert ("InferencePool", arguments[arguments.index("--pool-name") + 1]) in targets <= names


def test_the_default_picker_with_its_service_and_both_pools():
    manifest = serving(role(workers=1), plugins=[picker()])
    check_contract(manifest)
    bench = Bench().up(manifest)

    spec = bench.get(DEPLOYMENT, PICKER)["spec"]
    assert spec["replicas"] == 1
    (picking,) = spec["template"]["spec"]["containers"]
    assert " ".join(picking["command"] + picking["args"][:-1]) == (
        "/app/epp --pool-name llm-inference-pool --pool-namespace default --zap-encoder json "
        "--grpc-port 9002 --grpc-health-port 9003 --config-text"
    )
    assert picking["readinessProbe"]["grpc"] == {"port": 9003, "service": "readiness"}
    assert not {"initContainers", "volumes"} & spec["template"]["spec"].keys()
    service = bench.get(SERVICE, "llm-epp-service")["spec"]
    assert service["selector"] == spec["selector"]["matchLabels"] == spec["template"]["metadata"]["labels"]
    assert [(each["name"], each["port"], each["targetPort"]) for each in service["ports"]] == [
        (name, port, name) for name, port in (("grpc", 9002), ("grpc-health", 9003), ("metrics", 9090), ("zmq", 5557))
    ]
    selector = {Label.NAME: "llm", Label.SERVING: "true"}
    reference = {"group": "", "kind": "Service", "name": "llm-epp-service", "failureMode": "FailOpen"}
    assert bench.get(POOL, SHARED_POOL)["spec"] == {
        "selector": {"matchLabels": selector},
        "targetPorts": [{"number": 8000}],
        "endpointPickerRef": reference | {"port": {"number": 9002}},
    }
    assert bench.get(ALPHA_POOL, SHARED_POOL)["spec"] == {
        "selector": selector,
        "targetPortNumber": 8000,
        "extensionRef": reference | {"portNumber": 9002},
    }
    assert bench.selected(selector) == ["llm-0-server-0-0"]
    assert "kserve" not in str(list(bench.created.values())).lower()


@pytest.mark.parametrize(("served", "absent"), [(POOL, ALPHA_POOL), (ALPHA_POOL, POOL)])
def test_only_the_served_version_of_the_pool_is_written_and_watched(served, absent):
    made = render(serving(plugins=[picker()]), absent=[absent])

    assert [each["apiVersion"] for each in made.of_kind("InferencePool")] == [served.api_version]
    arguments = container(made.get("Deployment", PICKER)["spec"]["template"])["args"]
    assert (ALPHA_POOL.group in arguments) == (served == ALPHA_POOL)


def test_the_pools_port_is_the_routes_unless_it_has_its_own():
    for plugins in ([picker(port=9000), route()], [picker(), route(port=9000)]):
        bench = Bench().up(serving(plugins=plugins))
        assert bench.get(POOL, SHARED_POOL)["spec"]["targetPorts"] == [{"number": 9000}]
        assert bench.get(SERVICE, "llm-kthena-workload-svc")["spec"]["ports"][0]["targetPort"] == 9000


def test_replicas_elect_a_leader_and_when_unset_are_left_to_an_outside_scaler():
    bench = Bench()

    def state():
        spec = bench.get(DEPLOYMENT, PICKER)["spec"]
        leases = [name for kind, name in bench.created if kind.kind == "Lease"]
        return spec["replicas"], container(spec["template"])["args"].count(ELECTION), len(leases)

    bench.up(serving(plugins=[picker(replicas=3)]))
    assert state() == (3, 1, 1)
    bench.patch(DEPLOYMENT, PICKER, spec={"replicas": 5})
    assert state() == (3, 1, 1)
    bench.up(serving(plugins=[picker()]))
    assert state() == (3, 1, 1)
    bench.patch(DEPLOYMENT, PICKER, spec={"replicas": 1})
    assert state() == (1, 0, 0)
    bench.patch(DEPLOYMENT, PICKER, spec={"replicas": 2})
    assert state() == (2, 1, 1)


@pytest.mark.parametrize(
    "written", [{"args": [ELECTION[1:]]}, {"args": [f"{ELECTION}=true"]}, {"command": ["/epp", ELECTION]}]
)
def test_a_flag_is_not_added_twice_however_it_is_spelled(written):
    picking = container(pod_of(replicas=2, template=main(**written)))

    assert " ".join(picking["command"] + picking["args"]).count(ELECTION[2:]) == 1


def test_the_template_is_merged_over_the_default_pod():
    written = main(
        image="mirror/epp:1",
        args=["--v=4", "--zap-encoder=console"],
        resources={"requests": {"cpu": "2"}},
        ports=[{"name": "grpc", "containerPort": 7002}, {"name": "debug", "containerPort": 6060}],
        livenessProbe={"tcpSocket": {"port": 7002}},
        readinessProbe={"initialDelaySeconds": 1},
    )
    written["spec"]["nodeSelector"] = {"pool": "cpu"}
    written["metadata"] = {"labels": {"team": "a", "app.kubernetes.io/name": "mine"}, "annotations": {"note": "b"}}

    bench = Bench().up(serving(plugins=[picker(template=written)]))

    pod = bench.get(DEPLOYMENT, PICKER)["spec"]["template"]
    picking = container(pod)
    assert (picking["image"], pod["spec"]["nodeSelector"]) == ("mirror/epp:1", {"pool": "cpu"})
    assert picking["resources"] == {"requests": {"cpu": "2", "memory": "500Mi"}}
    assert picking["args"][:2] == ["--v=4", "--zap-encoder=console"] and "--zap-encoder" not in picking["args"]
    assert "grpc" not in picking["livenessProbe"] and picking["readinessProbe"]["grpc"]["port"] == 9003
    assert (pod["metadata"]["labels"]["team"], pod["metadata"]["labels"]["app.kubernetes.io/name"]) == ("a", "llm")
    assert pod["metadata"]["annotations"] == {"note": "b"}
    ports = by_name(bench.get(SERVICE, "llm-epp-service")["spec"]["ports"])
    assert "debug" not in ports
    assert ports["grpc"]["port"] == int(picking["args"][picking["args"].index("--grpc-port") + 1]) == 7002
    assert bench.get(POOL, SHARED_POOL)["spec"]["endpointPickerRef"]["port"] == {"number": 7002}

    bench.up(serving(plugins=[picker()]))
    assert bench.get(DEPLOYMENT, PICKER)["spec"]["template"] == pod_of()


def test_the_template_replaces_a_mount_and_loses_no_port_or_pull_secret():
    mount = {"name": "own", "mountPath": "/mnt/models/base"}
    statsd = {"name": "statsd", "containerPort": 9090, "protocol": "UDP"}
    written = main(ports=[{"name": "metrics", "containerPort": 9090}, statsd])
    written["spec"]["containers"].append({"name": "tokenizer", "volumeMounts": [mount]})
    written["spec"]["imagePullSecrets"] = [{"name": "a"}, {"name": "b"}]

    spec = pod_of(model="pvc://models/qwen", template=written)["spec"]

    assert spec["initContainers"][0]["volumeMounts"][-1] == mount
    (picking,) = spec["containers"]
    assert by_name(picking["ports"])["metrics"]["protocol"] == "TCP" and statsd in picking["ports"]
    assert spec["imagePullSecrets"] == [{"name": "a"}, {"name": "b"}]


# The tokenizer


def test_the_tokenizer_starts_after_its_files_are_fetched_and_before_the_picker():
    written = {
        "containers": [{"name": "tokenizer", "image": "mirror/tokenizer:1"}],
        "initContainers": [{"name": "own", "image": "own:1"}],
    }
    spec = pod_of(model="hf://Qwen/Qwen3-8B", template={"spec": written})["spec"]

    fetcher, own, tokenizer = spec["initContainers"]
    assert (own["name"], [each["name"] for each in spec["containers"]]) == ("own", ["main"])
    assert (tokenizer["image"], tokenizer["restartPolicy"]) == ("mirror/tokenizer:1", "Always")
    assert fetcher["args"] == ["hf://Qwen/Qwen3-8B", "/mnt/models"]
    assert set(json.loads(by_name(fetcher["env"])["STORAGE_ALLOW_PATTERNS"]["value"])) >= TOKENIZER_FILES
    mounts = {each["mountPath"]: each for each in tokenizer["volumeMounts"]}
    assert mounts.keys() == {"/tmp", "/.cache", "/tmp/tokenizer", "/mnt/models/base"}
    assert mounts["/mnt/models/base"]["readOnly"]
    assert {"name": mounts["/mnt/models/base"]["name"], "mountPath": "/mnt/models"} in fetcher["volumeMounts"]
    assert spec["containers"][0]["volumeMounts"] == [mounts["/tmp/tokenizer"]]


@pytest.mark.parametrize(("uri", "sub_path"), [("pvc://models/qwen/8b/", "qwen/8b"), ("pvc://models", None)])
def test_a_claim_is_mounted_with_nothing_to_fetch(uri, sub_path):
    spec = pod_of(model=uri)["spec"]

    (tokenizer,) = spec["initContainers"]
    mount = tokenizer["volumeMounts"][-1]
    assert mount.get("subPath") == sub_path
    assert by_name(spec["volumes"])[mount["name"]]["persistentVolumeClaim"] == {"claimName": "models", "readOnly": True}


def test_a_model_image_has_its_tokenizer_files_copied_out():
    copier, _ = pod_of(model="oci://registry.example.com/qwen:1")["spec"]["initContainers"]

    assert copier["image"] == "registry.example.com/qwen:1"
    assert set(copier["command"]) >= TOKENIZER_FILES


def test_a_template_can_bring_a_tokenizer_with_files_of_its_own():
    (tokenizer,) = pod_of(template={"spec": {"containers": [{"name": "tokenizer"}]}})["spec"]["initContainers"]

    assert "uds-tokenizer" in tokenizer["image"]
    assert "/mnt/models/base" not in str(tokenizer["volumeMounts"])


# Model pods


def test_prefill_and_decode_are_labelled_and_only_decode_entry_pods_get_the_sidecar():
    roles = role("p", workers=1), role("d", workers=1), role("cache")
    made = check_contract(serving(*roles, plugins=[picker(prefillRole="p", decodeRole="d")]))

    seen = {
        pod["metadata"]["name"]: (pod["metadata"]["labels"]["llm-d.ai/role"], pod["spec"].get("serviceAccountName"))
        for pod in made.pods
    }
    assert seen == {
        "llm-0-p-0-0": ("prefill", None),
        "llm-0-p-0-1": ("prefill", None),
        "llm-0-d-0-0": ("decode", "llm-sidecar-sa"),
        "llm-0-d-0-1": ("decode", None),
        "llm-0-cache-0-0": ("none", None),
    }
    (decode,) = (pod for pod in made.pods if "initContainers" in pod["spec"])
    (sidecar,) = decode["spec"]["initContainers"]
    assert (decode["metadata"]["name"], sidecar["restartPolicy"]) == ("llm-0-d-0-0", "Always")
    assert " ".join(sidecar["command"]) == (
        "/app/pd-sidecar --port=8000 --model-server-port=8001 --kv-connector=nixlv2 "
        "--inference-pool=default/llm-sidecar-pool --enable-ssrf-protection=true "
        "--pool-group=inference.networking.k8s.io --secure-proxy=false"
    )
    assert sidecar["image"] == "ghcr.io/llm-d/llm-d-router-disagg-sidecar:v0.10.0"


@pytest.mark.parametrize(
    ("image", "flags"),
    [
        (OLD_SIDECAR, "--vllm-port=8001 --connector=sglang"),
        ("mirror:5000/llm-d-routing-sidecar@sha256:" + "0" * 64, "--vllm-port=8001 --connector=sglang"),
        ("mirror/llm-d-router-disagg-sidecar:v0.9.0", "--vllm-port=8001 --kv-connector=sglang"),
        ("mirror/llm-d-routing-sidecar:v0.10.0-rc.1", "--model-server-port=8001 --kv-connector=sglang"),
        ("own/proxy:v0.1.0", "--vllm-port=8001 --kv-connector=sglang"),
    ],
)
def test_each_version_of_the_sidecar_gets_flags_that_it_knows(image, flags):
    made = render(serving(*split_roles(), plugins=[picker(sidecar={"image": image, "connector": "sglang"})]))

    (sidecar,) = made.get("Pod", "llm-0-decode-0-0")["spec"]["initContainers"]
    assert " ".join(sidecar["command"][2:4]) == flags and "--enable-ssrf-protection=true" in sidecar["command"]
    if "--connector" in flags:
        assert [each["value"] for each in sidecar["env"]] == [SHARED_POOL, "default"]
    else:
        assert "--inference-pool=default/llm-sidecar-pool" in sidecar["command"]


def test_the_sidecar_may_call_a_prefill_pod_that_is_out_of_traffic():
    bench = Bench()
    bench.unready = {"llm-0-prefill-0-0"}
    bench.up(serving(*split_roles(), plugins=[picker()]))

    routed, allowed = (bench.get(POOL, name)["spec"]["selector"] for name in (SHARED_POOL, "llm-sidecar-pool"))
    assert "llm-0-prefill-0-0" not in bench.selected(routed["matchLabels"])
    assert "llm-0-prefill-0-0" in bench.selected(allowed["matchLabels"])


@pytest.mark.parametrize("sidecar", [{"connector": "mooncake"}, {"connector": "mine", "image": "own/proxy:v0.7.1"}])
def test_a_connector_is_accepted_if_the_image_has_it_or_is_unknown(sidecar):
    assert render(serving(*split_roles(), plugins=[picker(sidecar=sidecar)])).pods


@pytest.mark.parametrize(("user", "non_root"), [(0, None), (1000, True)])
def test_the_sidecar_takes_resources_and_can_start_in_a_pod_that_runs_as_root(user, non_root):
    roles = split_roles(pod={"securityContext": {"runAsUser": user}})
    made = render(serving(*roles, plugins=[picker(sidecar={"resources": {"limits": {"cpu": 0.5}}})]))

    (sidecar,) = made.get("Pod", "llm-0-decode-0-0")["spec"]["initContainers"]
    assert (sidecar["securityContext"].get("runAsNonRoot"), sidecar["resources"]) == (
        non_root,
        {"limits": {"cpu": "500m"}},
    )


def test_a_single_role_does_both_and_the_authors_own_label_and_sidecar_stand():
    (pod,) = render(serving(role("decode"), plugins=[picker()])).pods
    assert (pod["metadata"]["labels"]["llm-d.ai/role"], pod["spec"].get("initContainers")) == ("both", None)

    own = {"name": "llm-d-routing-sidecar", "image": "own:1", "ports": [{"containerPort": 8000}]}
    written = template(pod={"initContainers": [own]}) | {"metadata": {"labels": {"llm-d.ai/role": "prefill-decode"}}}
    pod = render(serving(role("prefill"), role("decode", pod=written), plugins=[picker()])).get(
        "Pod", "llm-0-decode-0-0"
    )
    assert pod["metadata"]["labels"]["llm-d.ai/role"] == "prefill-decode"
    assert [each["image"] for each in pod["spec"]["initContainers"]] == ["own:1"]


@pytest.mark.parametrize(
    ("engine", "how"),
    [
        ({"ports": [{"containerPort": 8000}]}, "declares port 8000"),
        ({"args": ["--port", "8000"]}, "is started with --port 8000"),
        ({"args": ["--port=8000"]}, "is started with --port 8000"),
        ({"command": ["sh", "-c", 'serve \\\n --port "8000" \\\n --model x']}, "is started with --port 8000"),
        ({"command": ["vllm", "serve", "model"]}, "runs vLLM on its default port"),
        ({"command": ["vllm", "serve", "--port", "8001", "--metrics-port", "8000"]}, None),
        ({"command": ["vllm", "serve", "--port=$(PORT)"]}, None),
        ({"command": ["vllm", "serve", "--config", "x"], "ports": [{"containerPort": 8001}]}, None),
        ({"args": ["--port", "80001"]}, None),
    ],
)
def test_a_decode_engine_on_the_sidecars_port_is_refused_with_the_remedy(engine, how):
    manifest = serving(*split_roles(**engine), plugins=[picker()])
    if how:
        place = r"roles\[1\].entryTemplate.spec.containers\[0\]"
        with pytest.raises(Rejected, match=f"{place}: {how}.* start the decode engine with --port 8001"):
            render(manifest)
    else:
        assert len(render(manifest).pods) == 2


def test_only_the_roles_and_the_sidecar_replace_model_pods():
    edits = {
        "replicas": 2,
        "config": {"inline": {"plugins": []}},
        "template": main(image="epp:2"),
        "model": "hf://a/b",
        "port": 8000,
        "poolRef": {"name": "theirs"},
    }
    fields = {field.alias for field in EndpointPicker.model_fields.values()}
    assert fields - edits.keys() == {"prefillRole", "decodeRole", "sidecar"}
    bench = Bench().up(serving(*split_roles(), plugins=[picker()]))
    before = bench.uids(), bench.revision

    for chain in (*([picker(**{key: value})] for key, value in edits.items()), [picker(), route(), hold(1)]):
        bench.up(serving(*split_roles(), plugins=chain))
        assert (bench.uids(), bench.revision, verdict(bench, "SpecValid")[0]) == (*before, "True")
        assert SHARED_POOL in bench.names(POOL), "the sidecars' pool is there whatever the routing"

    bench.up(serving(*split_roles(), plugins=[picker(sidecar={"image": "sidecar:2"})]))
    assert not set(bench.uids().values()) & set(before[0].values())


def test_each_revisions_picker_fits_that_revisions_roles():
    bench = Bench().up(serving(*split_roles(), replicas=2, plugins=[picker(), route(), hold(2)]))
    old = bench.revision

    new = bench.up(serving(replicas=2, plugins=[picker(), route(), hold(1, 1)])).revision

    def is_split(revision):
        return "pd-profile-handler" in str(bench.get(DEPLOYMENT, f"llm-{revision}-kthena-router-scheduler"))

    def sidecar_objects():
        return [name for _, name in bench.created if "sidecar" in name or name == SHARED_POOL]

    assert (is_split(old), is_split(new), len(sidecar_objects())) == (True, False, 7)
    assert "llm-2-server-0-0" in bench.selected(bench.get(SERVICE, "llm-kthena-workload-svc")["spec"]["selector"])
    bench.up(serving(replicas=2, plugins=[picker(), route(), hold(2, 0)]))
    assert sidecar_objects() == []


@pytest.mark.parametrize(
    ("plugins", "error"),
    [
        ([picker(replicas=-1)], "config.replicas"),
        ([picker(replicas=True)], "config.replicas"),
        ([picker(config={"inline": "a", "ref": {"name": "b"}})], "config.config: must have either inline or ref"),
        ([picker(config={"plugins": []})], "config.config.plugins: unknown field"),
        *(([picker(model=uri)], "config.model: must be hf://") for uri in ("gs://a", "a/b", "hf://", "pvc://a/../b")),
        ([picker(template={"containers": []})], "config.template.containers: unknown field"),
        ([picker(template={"spec": {"containers": {}}})], "config.template.spec.containers: must be a list"),
        ([picker(template=main(args=[4]))], r"containers\[0\].args\[0\]: must be a string"),
        ([picker(template=main(name="epp"))], "adds the container 'epp' with no image; the picker's own is 'main'"),
        ([picker(template=main(args=["-pool-name=x"]))], "cannot set --pool-name; .* use poolRef"),
        ([picker(template={"spec": {"initContainers": [{"name": "main", "image": "x"}]}})], "'main' twice"),
        ([picker(template={"metadata": {"labels": {Label.SERVING: "true"}}})], "labels: cannot set .*serving"),
        ([picker(prefillRole="p")], "config.prefillRole: 'p' names no role; the roles are: prefill, decode"),
        ([picker(prefillRole="decode")], "must differ from prefillRole"),
        ([picker(sidecar={"enginePort": 8000})], "config.sidecar: port and enginePort must differ"),
        ([picker(sidecar={"connector": "nixl"})], "config.sidecar.connector: 'nixl' is unknown .* has: nixlv2, "),
        ([picker(sidecar={"connector": "mooncake", "image": OLD_SIDECAR})], "'mooncake' is unknown to .*v0.7.1"),
        ([picker(), route(port=9000)], "config.sidecar.port: is 8000, but the port of gateway-route is 9000"),
        ([picker() | {"scope": {"roles": ["decode"]}}], "scope.roles: must include both"),
        ([picker(), picker(replicas=2)], "can be listed only once"),
    ],
)
def test_bad_config_is_refused_with_its_place(plugins, error):
    with pytest.raises(Rejected, match=error):
        render(serving(*split_roles(), plugins=plugins))
