"""`kthena logs` against a real kubelet."""

from kthena import MODEL_SERVING
from kthena.sandbox.processes import Process, kthena_command
from tests.e2e.real_site import pod_of, shell, until_told
from tests.support.specs import role, serving
from tests.unit.command_line import kthena

DECODE = "llm-0-decode-0-0"
# A colour, a sequence that clears the screen, Rich markup and a byte that is not UTF-8.
ODD, ODD_AS_TEXT = r"\033[31mred\033[2J [bold]\377", r"red\x1b[2J [bold]\xff"


def test_logs_by_role_and_failing_pod_before_and_after_a_rebuild(site, tmp_path):
    def logs(*arguments):
        return kthena("--kubeconfig", site.box.kubeconfig, "-n", site.namespace, "logs", *arguments)

    talker = pod_of(shell(f"echo up $HOSTNAME; printf '{ODD}\\n'; ({until_told(3)}) || echo last words; exit 3"))
    talker["spec"]["terminationGracePeriodSeconds"] = 1
    patient = {"restartGracePeriodSeconds": 600}
    fetch = shell("echo no weights; exit 2", "fetch")
    site.apply(serving(role(pod=pod_of(initContainers=[fetch])), name="stuck", group=patient))
    site.up(serving(role("prefill", pod=talker), role("decode", pod=talker), group=patient))

    assert logs("llm", "--role", "decode").out.splitlines() == [f"up {DECODE}", ODD_AS_TEXT]
    assert logs("llm", "--group", "0", "--tail", "1").out.splitlines() == [
        f"[{DECODE}/main] {ODD_AS_TEXT}",
        f"[llm-0-prefill-0-0/main] {ODD_AS_TEXT}",
    ]
    assert logs("llm", "--failing").errors == ["llm has no failing pod"]
    assert logs("llm", "--previous").errors == ["llm has no restarted container"]

    site.condition("PodsHealthy", False, "InitContainerFailed", "stuck")
    # The kubelet has no log to give for the moment in which it starts the container again.
    site.until(lambda: logs("stuck", "--failing") == (0, "no weights\n", "Log of stuck-0-server-0-0/fetch:\n"))
    assert "stuck-0-server-0-0/main has not started (InitContainerFailed" in logs("stuck", "-c", "main").errors[0]

    command = kthena_command("logs", "llm", "-f", "--kubeconfig", site.box.kubeconfig, "-n", site.namespace)
    follower = Process("follower", command, tmp_path)
    site.cleanup.callback(follower.stop)

    def has_seen_starts(count):
        return site.until(lambda: follower.output().count(f"[{DECODE}/main] up {DECODE}\n") == count, f"start {count}")

    has_seen_starts(1)
    site.touch(DECODE, "/tmp/exit")
    has_seen_starts(2)
    assert f"[{DECODE}/main] last words" in follower.output()
    assert logs("llm", "--role", "decode", "--previous", "--tail", "1").out == "last words\n"

    # With no grace, the next crash deletes the pod and its log.
    site.until(lambda: site.container_status(DECODE)["ready"], "the restarted container")
    site.available()
    before = site.uids()[DECODE]
    site.patch(MODEL_SERVING, "llm", {"spec": {"template": {"restartGracePeriodSeconds": 0}}})
    site.seen()
    site.touch(DECODE, "/tmp/exit")
    site.until(lambda: site.uids().get(DECODE) not in (None, before), "the rebuild")
    kept = logs("llm", "--previous")
    assert kept.out.endswith("last words\n") and "\x1b" not in kept.out and "on node real-node" in kept.err
    has_seen_starts(3)
    assert follower.output().count("up llm-0-prefill-0-0") == 1
