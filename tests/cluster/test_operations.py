"""The controller as it is installed: its flags, rights, lease, webhook, health, metrics and logs."""

import base64
import contextlib
import json
import os
import signal
import ssl
import subprocess
import urllib.error
import urllib.request
from datetime import UTC, datetime, timedelta
from pathlib import Path

import pytest
from prometheus_client.parser import text_string_to_metric_families

from kthena import MODEL_SERVING, Kind
from kthena.api import names
from kthena.client.client import ApiError
from kthena.client.lease import LEASE
from kthena.controller.certificates import SECRET, WEBHOOK_CONFIGURATION, Certificates, generate
from kthena.install import manifests as install
from kthena.install.manifests import Install
from kthena.k8s.kinds import CONFIG_MAP, POD
from kthena.plugins.registry import Registry
from kthena.sandbox.control_plane import CONTROLLER_USER
from kthena.sandbox.processes import Process, free_port, kthena_command
from tests.support.plugins import CLASSES, FLAGS
from tests.support.site import SERVICE, Site, kthena
from tests.support.specs import plugin, role, serving, template

HOME = install.DEFAULT_NAMESPACE
ROLE = Kind("rbac.authorization.k8s.io/v1", "Role", "roles")
WEBHOOK_HOST = f"{install.WEBHOOK_NAME}.{HOME}.svc"
pytestmark = [pytest.mark.slow, pytest.mark.usefixtures("no_shared_controller")]


@pytest.fixture
def start(site, tmp_path):
    """Starts a controller that ends with the test."""

    def start(*flags, name="controller", kubeconfig=None, until="reconciling"):
        command = kthena_command(
            "run", "--kubeconfig", kubeconfig or site.box.plane.kubeconfig(CONTROLLER_USER), *flags
        )
        process = Process(name, command, tmp_path, cwd=Path.cwd())
        site.cleanup.callback(process.stop, kill=True)
        process.wait_until(lambda: until in process.output())
        return process

    if site.api.get(LEASE, install.NAME, HOME):
        site.api.delete(LEASE, install.NAME, HOME)
    return start


def fetch(url, data=None, content_type="application/json"):
    unverified = ssl.create_default_context()
    unverified.check_hostname, unverified.verify_mode = False, ssl.CERT_NONE
    opener = urllib.request.build_opener(
        urllib.request.ProxyHandler({}), urllib.request.HTTPSHandler(context=unverified)
    )
    try:
        with opener.open(urllib.request.Request(url, data, {"Content-Type": content_type})) as response:
            return response.status, response.read().decode()
    except urllib.error.HTTPError as error:
        return error.code, error.read().decode()


def version(image):
    return serving(role(workers=1, pod=template(image)), replicas=6)


def test_sigterm_hands_a_rollout_to_the_standby_without_waiting_for_the_lease(site, start):
    flags = ("--leader-elect", "--lease-seconds=600")
    first = start(*flags, name="first")
    second = start(*flags, name="second", until="standing by")
    site.up(version("app:v1"))
    history, held = site.history(), site.api.get(LEASE, install.NAME, HOME)["spec"]

    site.apply(version("app:v2"))
    site.until(lambda: "app:v2" in site.images().values(), every=0.002)
    assert "reconciling" not in second.output() and first.stop() == 0

    site.available()
    now = site.api.get(LEASE, install.NAME, HOME)["spec"]
    assert now["holderIdentity"] != held["holderIdentity"] and now["leaseTransitions"] == held["leaseTransitions"] + 1
    assert history.fewest_ready(2) == 5 and list(history.created().values()) == [1] * 12


def test_a_leader_that_cannot_renew_stops_writing_before_its_lease_runs_out_and_exits(site, start, proxy):
    first = start("--leader-elect", "--lease-seconds=4", name="first", kubeconfig=proxy.kubeconfig())
    start("--leader-elect", name="second", until="standing by")
    site.up(version("app:v1"))
    history = site.history()

    proxy.decide = lambda seen: "hang" if "/leases" in seen.path else None
    site.apply(version("app:v2"))
    site.until(lambda: first.exit_code is not None, "the leader to give up")

    assert first.exit_code == 1 and "lost the Lease" in first.output()
    renewed = max(seen.at for seen in proxy.seen if "/leases" in seen.path and not seen.fault)
    assert max(seen.at for seen in proxy.seen if seen.method != "GET") < renewed + 4
    site.scale(7)
    site.available()
    assert history.fewest_ready(2) == 5 and list(history.created().values()) == [1] * 14


def test_a_leader_that_wakes_after_its_lease_was_taken_writes_nothing(site, start, proxy):
    first = start("--leader-elect", "--lease-seconds=4", name="first", kubeconfig=proxy.kubeconfig())
    site.up(version("app:v1"))
    os.kill(first.pid, signal.SIGSTOP)
    site.apply(version("app:v2"))
    start("--leader-elect", name="second")
    site.available()
    before, asleep = site.uids(), len(proxy.seen)

    os.kill(first.pid, signal.SIGCONT)

    site.until(lambda: first.exit_code == 1, "the old leader to exit")
    assert [seen for seen in proxy.seen[asleep:] if seen.method != "GET"] == [] and site.uids() == before
    assert "this process was paused or starved of CPU" in first.output()


def test_a_standby_whose_watch_has_missed_writes_catches_up_without_a_list(site, start, proxy):
    first = start("--leader-elect", name="first")
    site.up(version("app:v1"))
    start("--leader-elect", name="second", until="standing by", kubeconfig=proxy.kubeconfig())
    site.until(lambda: proxy.watches("podgroups") and proxy.watches("services"), "the companions' caches")
    for resource in ("pods", "configmaps", "controllerrevisions", "services", "podgroups", "modelservings"):
        assert proxy.spoil_watches(resource, "silent")
    site.up(version("app:v2"))
    before, asked = site.uids(), len(proxy.seen)

    first.stop()

    site.scale(7)
    site.available()
    since = [seen for seen in proxy.seen[asked:] if site.namespace in seen.path or "limit" in seen.query]
    assert before.items() < site.uids().items() and not any(seen.method == "DELETE" for seen in since)
    assert sum(seen.method == "POST" and seen.path.endswith("/pods") for seen in since) == 2
    assert {seen.query["limit"] for seen in since if "limit" in seen.query} == {"1"}


def test_confined_to_namespaces_it_needs_no_other_right_and_names_one_that_is_missing(site, start, tmp_path):
    elsewhere, registry, port = Site(site.box), Registry(CLASSES), free_port()
    site.cleanup.callback(elsewhere.close)
    site.cleanup.callback(site.box.admit, registry)
    for each in Install(registry, watch_namespaces=[site.namespace]).access():
        site.api.apply(each)
    full = site.get(ROLE, install.NAME)["rules"]
    less = [rule | {"resources": [name for name in rule["resources"] if name != "secrets"]} for rule in full]
    site.patch(ROLE, install.NAME, {"rules": [rule for rule in less if rule["resources"]]})
    upstream_flags = ["--v=2", "--leader-elect=true", "--enable-webhook=false", "--controllers=*,-autoscaler"]
    upstream_flags += ["--kube-api-qps=500", "--kube-api-burst", "20", "--workers=5", "--debug-port", "9000"]
    upstream_flags += ["--no-crash-logs"]
    controller = start(*FLAGS, *upstream_flags, f"-n{site.namespace}", f"--metrics-port={port}", "--log-format=json")

    secret = {"apiVersion": "v1", "kind": "Secret", "metadata": {"name": "key"}, "data": {"key": "c2VzYW1l"}}
    elsewhere.apply(serving())
    site.apply(serving(name="needy", plugins=[plugin("declare", objects=[secret])]))
    flaky = plugin("flaky", folder=str(tmp_path))
    site.up(serving(role(pod=template(env=[{"name": "TOKEN", "value": "sesame"}])), replicas=2, plugins=[flaky]))

    message = site.condition("Reconciled", False, "KindUnavailable", name="needy")["message"]
    assert message == f"permission is missing to list and watch secrets in namespace {site.namespace}"
    assert site.available("needy") and not elsewhere.pods()
    site.patch(ROLE, install.NAME, {"rules": full})
    site.until(lambda: site.get(SECRET, "key"), "the plugin to heal")

    assert site.get(POD, "llm-0-server-0-0")["spec"]["containers"][0]["terminationMessagePolicy"] == "File"
    gpus = {"limits": {"nvidia.com/gpu": 2}}
    site.apply(serving(role("a", 2, pod=template(resources=gpus)), role("b", pod=template("unready")), name="idle"))
    site.condition("ARoleReady", True, name="idle")
    # The server respells this amount as one that we do not read, which must not fail the scrape.
    absurd = template("unready", resources={"limits": {"memory": "1000e99"}}, pod={"nodeName": "nowhere"})
    site.apply(serving(role(pod=absurd), name="absurd", schedulerName="default-scheduler"))
    site.until(lambda: site.pods("absurd"))
    site.seen("absurd")
    site.crash("llm-0-server-0-0", reason="OOMKilled")
    site.event("PodFailed")
    (tmp_path / "deletion_cost").touch()
    site.scale(1)
    site.condition("Reconciled", False, "PluginFailed")
    site.until(lambda: site.status()["availableReplicas"] == 2)
    url = f"http://127.0.0.1:{port}"
    assert fetch(f"{url}/healthz") == fetch(f"{url}/readyz") == (200, "ok\n")
    samples = {
        (sample.name, *(value for key, value in sorted(sample.labels.items()) if key != "namespace")): sample.value
        for family in text_string_to_metric_families(fetch(f"{url}/metrics")[1])
        for sample in family.samples
    }
    assert (
        samples["kthena_groups", "llm", "available"] == 2 and samples["kthena_rebuilds_total", "OOMKilled", "llm"] == 1
    )
    replicas = [
        samples["kthena_role_replicas", "idle", name, state] for name in "ab" for state in ("wanted", "serving")
    ]
    assert replicas == [2, 2, 1, 0] and samples["kthena_idle_devices", "idle", "nvidia.com/gpu"] == 4
    assert [samples["kthena_condition", "idle", status, "Ready"] for status in ("True", "False")] == [0, 1]
    assert samples["kthena_rollout_state", "llm", "Complete"] == 1
    assert samples["kthena_leader",] == 1 and samples["kthena_queue_depth",] <= 2
    assert samples["kthena_hook_errors_total", "deletion_cost", "flaky"] >= 1
    assert samples["kthena_hook_errors_total", "on_pod_create", "flaky"] == 0
    assert samples["kthena_hook_seconds_sum", "on_pod_create", "flaky"] > 0
    assert samples["kthena_api_requests_total", "201", "POST"] > 4 and samples["kthena_reconcile_seconds_count",] > 4

    logged = [json.loads(line)["message"] for line in controller.output().splitlines()]
    assert any(line.startswith("--debug-port is ignored") for line in logged)
    assert any("plugin 'flaky' failed in deletion_cost with RuntimeError, at " in line for line in logged)
    for private in ("sesame", "c2VzYW1l", str(tmp_path), site.box.plane.tokens[CONTROLLER_USER]):
        assert private not in controller.output()


def test_readyz_says_what_is_missing(site, start, proxy):
    port = free_port()
    proxy.decide = lambda seen: 403 if seen.path.endswith("/pods") or "/leases" in seen.path else None

    start("--leader-elect", f"--metrics-port={port}", kubeconfig=proxy.kubeconfig(), until="WARNING cannot take")

    assert fetch(f"http://127.0.0.1:{port}/readyz") == (
        503,
        "permission is missing to list and watch pods in all namespaces\n"
        f"cannot take the Lease {HOME}/{install.NAME}: injected\n",
    )


@pytest.fixture
def webhook_port(site):
    """The printed webhook configuration, with its Service leading to a port on loopback."""
    port = free_port()
    *_, service, configuration = Install(Registry(), watch_namespaces=[site.namespace]).objects()
    configuration["webhooks"][0]["failurePolicy"] = "Fail"
    configuration["webhooks"][0]["clientConfig"]["service"]["port"] = port
    for each in (service | {"spec": {"type": "ExternalName", "externalName": "localhost"}}, configuration):
        site.api.create(each)
    yield port
    site.api.delete(WEBHOOK_CONFIGURATION, install.WEBHOOK_NAME)
    site.api.delete(SERVICE, install.WEBHOOK_NAME, HOME)
    if site.api.get(SECRET, install.CERTIFICATE_SECRET, HOME):
        site.api.delete(SECRET, install.CERTIFICATE_SECRET, HOME)


def refusal(site, manifest):
    try:
        site.apply(manifest)
    except ApiError as error:
        return str(error)
    return ""


def test_the_webhook_refuses_what_validate_refuses_and_never_blocks_a_stop(site, start, webhook_port, proxy):
    proxy.decide = lambda seen: 403 if seen.path.endswith("/gateways") else None
    start(*FLAGS, f"--port={webhook_port}", until="/validate", kubeconfig=proxy.kubeconfig())
    bad = serving(role("Upper", pod=template(comand=["x"])), plugins=[plugin("stamp", vaule="x")])

    message = site.until(lambda: "denied the request" in (found := refusal(site, bad)) and found, "the webhook")

    offline = [
        line.split(": ", 1)[1] for line in kthena("validate", "-", *FLAGS, stdin=json.dumps(bad)).stderr.splitlines()
    ]
    assert len(offline) == 3 and all(problem in message for problem in offline) and site.get() is None
    assert refusal(site, serving(name="unread", plugins=[plugin("gateway-route", gateways=[{"name": "any"}])])) == ""
    site.delete(MODEL_SERVING, "unread")
    odd = template(args=["$(LWS_LEADER_ADDRESS)"], name="g" * 300)
    manifest = json.dumps(serving(role(pod=odd), name="odd"))
    kubectl = [site.box.kubectl, f"--kubeconfig={site.box.kubeconfig}", f"--cache-dir={site.box.folder}"]
    create = [*kubectl, "create", "--dry-run=server", "--validate=false", "-n", site.namespace, "-f-"]
    warned = subprocess.run(create, input=manifest, capture_output=True, text=True, check=True)
    (warning,) = warned.stderr.removeprefix("Warning: ").splitlines()
    assert "nothing sets LWS_LEADER_ADDRESS" in warning and len(warning) == 256
    uses_preset = serving(plugins=[{"name": "preset", "config": {"name": "house"}}])
    assert "house" in refusal(site, uses_preset)
    preset = {"apiVersion": "v1", "kind": "ConfigMap", "metadata": {"name": "house"}, "data": {"plugins": "[]"}}
    site.api.create(preset, HOME)
    site.up(uses_preset)
    site.api.delete(CONFIG_MAP, "house", HOME)
    site.condition("SpecValid", False)
    with pytest.raises(ApiError, match="must be a time"):
        site.annotate(names.RESTARTED_AT, "now")
    site.annotate(names.STOP, "true")
    site.until(lambda: not site.list(POD), "the stop")
    site.delete(MODEL_SERVING, "llm", propagationPolicy="Foreground")
    site.until(lambda: site.get() is None, "the finalizer to come off")
    url = f"https://127.0.0.1:{webhook_port}/validate"
    assert fetch(url, b"{")[0] == fetch(url, b"{}")[0] == fetch(url, b"{}", "text/plain")[0] == 400


def test_neither_the_lease_nor_the_webhook_waits_for_a_plan_or_a_review(site, start, webhook_port, tmp_path):
    controller = start(*FLAGS, "--leader-elect", "--lease-seconds=3", f"--port={webhook_port}", until="/validate")
    slow = serving(plugins=[plugin("slow", folder=str(tmp_path))])
    site.until(lambda: not refusal(site, slow), "the webhook")
    site.available()
    (tmp_path / "hang").touch()
    site.scale(2)
    site.until((tmp_path / "entered").exists, "the plan to begin")
    dry_run = site.api.client.create(MODEL_SERVING, site.namespace, slow | {"metadata": {"name": "dry"}}, dry_run=True)
    review, renewals = site.api.spawn(dry_run), set()

    def renewed_for_longer_than_the_lease():
        renewals.add(site.api.get(LEASE, install.NAME, HOME)["spec"]["renewTime"])
        return len(renewals) > 8

    site.until(renewed_for_longer_than_the_lease)
    assert "limit is 64" in refusal(site, serving(role(workers=511), name="long", plugins=[plugin("stamp")] * 400))

    assert controller.exit_code is None and not review.done()
    assert controller.stop() == 0


def test_an_ageing_certificate_is_renewed_and_trusted_before_it_is_served(site, webhook_port):
    keeper = Certificates(site.api.client, HOME, install.WEBHOOK_NAME, install.CERTIFICATE_SECRET, None)

    def refresh():
        site.api.run(keeper.refresh())
        stored = site.api.get(SECRET, install.CERTIFICATE_SECRET, HOME)["data"]["tls.crt"]
        bundle = site.api.get(WEBHOOK_CONFIGURATION, install.WEBHOOK_NAME)["webhooks"][0]["clientConfig"]["caBundle"]
        client = ssl.create_default_context(cadata=base64.b64decode(bundle).decode())
        client.verify_flags &= ~ssl.VERIFY_X509_STRICT
        return base64.b64decode(stored).decode(), handshake(client, listener or keeper.listener_context())

    listener = None
    old, key = generate(WEBHOOK_HOST, datetime.now(UTC) - timedelta(days=243, hours=7))
    data = {
        name: base64.b64encode(value).decode()
        for name, value in {"tls.crt": old, "tls.key": key, "ca.crt": old}.items()
    }
    site.api.create(
        {"apiVersion": "v1", "kind": "Secret", "metadata": {"name": install.CERTIFICATE_SECRET}, "data": data}, HOME
    )
    assert refresh() == (old.decode(), old.decode())
    listener = keeper.listener_context()

    with pytest.MonkeyPatch.context() as patch:
        patch.setattr("kthena.controller.certificates._now", lambda: datetime.now(UTC) + timedelta(minutes=59))
        new, served = refresh()

    assert new != served == old.decode()
    assert refresh() == (new, new)


def test_a_certificate_in_files_is_served_and_read_again(site, tmp_path):
    files = tmp_path / "tls.crt", tmp_path / "tls.key"
    keeper = Certificates(site.api.client, HOME, install.WEBHOOK_NAME, install.CERTIFICATE_SECRET, files)
    listener = None

    for _ in range(2):
        for path, pem in zip(files, generate(WEBHOOK_HOST, datetime.now(UTC)), strict=True):
            path.write_bytes(pem)
        site.api.run(keeper.refresh())
        listener = listener or keeper.listener_context()
        client = ssl.create_default_context(cafile=files[0])
        client.verify_flags &= ~ssl.VERIFY_X509_STRICT
        assert handshake(client, listener) == files[0].read_text()

    assert site.api.get(SECRET, install.CERTIFICATE_SECRET, HOME) is None


def handshake(client, server):
    """The certificate that the server presents, once the client has verified it for the webhook's Service."""
    to_server, to_client = ssl.MemoryBIO(), ssl.MemoryBIO()
    ends = (
        client.wrap_bio(to_client, to_server, server_hostname=WEBHOOK_HOST),
        server.wrap_bio(to_server, to_client, True),
    )
    for end in ends * 3:
        with contextlib.suppress(ssl.SSLWantReadError):
            end.do_handshake()
    return ssl.DER_cert_to_PEM_cert(ends[0].getpeercert(binary_form=True))
