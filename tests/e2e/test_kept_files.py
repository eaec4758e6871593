"""Files that outlive a container or a pod, as downloaded weights should."""

from kthena.sandbox.real.images import add_busybox, add_text, write_image
from kthena.sandbox.real.programs import host_programs
from tests.builtin.test_volume_claims import claim
from tests.e2e.images import SAME_AS_KTHENA
from tests.e2e.real_site import GATEWAY, STAY, engine, pod_of, shell
from tests.support.load import Load
from tests.support.specs import plugin, role, serving

MOUNT = {"volumeMounts": [{"name": "weights", "mountPath": "/weights"}]}


def sidecar(site, folder, version):
    """One whose image has its version in /version."""

    def fill(files):
        add_busybox(files, host_programs()["busybox"])
        add_text(files, "version", version)

    name = f"sandbox.kthena.io/versioned:{version}"
    site.box.load_image(write_image(folder / "image.tar", name, fill, {"Env": ["PATH=/bin"]}))
    return shell(name="side", restartPolicy="Always", **MOUNT) | {"image": name}


def test_an_update_in_place_keeps_an_empty_dir_and_fails_no_request(site, kthena_image, tmp_path):
    def model(version, image):
        pod = engine("v1")
        pod["spec"]["containers"][0]["image"] = image
        pod["spec"] |= {"initContainers": [sidecar(site, tmp_path, version)], "volumes": [{"name": "weights"}]}
        chain = [plugin("gateway-route", gateways=[{"name": "gw"}]), plugin("in-place-update")]
        return serving(role(pod=pod), replicas=2, plugins=chain)

    site.apply(GATEWAY)
    site.up(model("v1", kthena_image))
    before = site.uids()
    for pod in before:
        site.run_in(pod, "echo kept > /weights/file", "side")

    with Load(site.chat_url()) as load:
        # The engine's two names have one digest, so only its restart count shows the update.
        site.up(model("v2", SAME_AS_KTHENA))
        sent = load.sent
        site.until(lambda: load.sent > sent + 60, "three more seconds of load")

    print(f"in place: {dict(load.verdicts)}")
    assert not load.failures and site.uids() == before
    for pod in before:
        assert site.run_in(pod, "cat /weights/file /version", "side").split() == ["kept", "v2"]
        assert site.container_status(pod)["restartCount"] == 1
    assert not site.events("PodFailed")


def test_a_file_on_a_claim_survives_a_rebuild_and_a_rollout(site):
    def model(version):
        chain = [plugin("volume-claims", templates=[claim(size="1Mi")])]
        return serving(role(pod=pod_of(shell(f"echo {version} >> /weights/starts; {STAY}", **MOUNT))), plugins=chain)

    def starts(*expected):
        site.until(lambda: site.run_in(pod, "cat /weights/* || true").split() == [*expected], f"the starts {expected}")

    pod = "llm-0-server-0-0"
    site.up(model("v1"))
    starts("v1")

    site.replace_pod(pod)
    starts("v1", "v1")
    site.up(model("v2"))
    starts("v1", "v1", "v2")
