"""What only a running container can show about the pods that we make."""

import json

from tests.e2e.real_site import STAY, passes, pod_of, shell
from tests.support import readme
from tests.support.site import kthena
from tests.support.specs import leader_worker_set, role, serving

# The entry pod answers with its name and a line that the caller sent, and is ready once both workers have called.
ENTRY = """
echo 'read -r line; echo "$line" >> /tmp/heard; echo "$HOSTNAME heard $line"' > /tmp/answer
nc -ll -p 7000 -e sh /tmp/answer &
"""
WORKER = """
until reply=$(echo "worker $WORKER_INDEX of $GROUP_SIZE" | nc -w 2 "$ENTRY_ADDRESS" 7000) && [ -n "$reply" ]; do
  sleep 0.2
done
echo "$reply"; touch /tmp/done
"""


def test_workers_find_their_own_entry_pod_before_it_is_ready_and_exchange_data_with_it(site):
    entry = pod_of(shell(ENTRY + STAY, readinessProbe=passes("[ $(sort -u /tmp/heard | wc -l) = 2 ]")))
    worker = pod_of(shell(WORKER + STAY, readinessProbe=passes("test -e /tmp/done")))

    site.up(serving(role("decode", workers=2, pod=entry) | {"workerTemplate": worker}, replicas=2))

    for group in (0, 1):
        replica = f"llm-{group}-decode-0"
        assert site.run_in(f"{replica}-0", "sort -u /tmp/heard") == "worker 1 of 3\nworker 2 of 3\n"
        for index in (1, 2):
            assert site.box.logs(f"{replica}-{index}", site.namespace).endswith(
                f"{replica}-0 heard worker {index} of 3\n"
            )


def test_a_converted_leaderworkersets_workers_reach_their_leader_with_their_commands_unedited(site):
    script = WORKER.replace("$WORKER_INDEX", "$LWS_WORKER_INDEX").replace("$GROUP_SIZE", "$LWS_GROUP_SIZE")
    address = {"name": "LEADER", "value": "$(LWS_LEADER_ADDRESS)"}
    worker = shell(script.replace("ENTRY_ADDRESS", "LEADER") + STAY, env=[address])
    leader = shell(ENTRY + STAY, readinessProbe=passes("[ $(sort -u /tmp/heard | wc -l) = 2 ]"))
    source = leader_worker_set(pod_of(worker), size=3, leaderTemplate=pod_of(leader))

    site.kubectl("apply", "-f", "-", input=kthena("convert", "-", stdin=json.dumps(source)).stdout)

    site.available()
    assert site.run_in("llm-0-default-0-0", "sort -u /tmp/heard") == "worker 1 of 3\nworker 2 of 3\n"


def test_the_readmes_plugin_lets_a_pod_read_the_nodes_cache(site, tmp_path, monkeypatch):
    (tmp_path / "readme_plugin.py").write_text(readme.block("python"))
    monkeypatch.setenv("PYTHONPATH", str(tmp_path))
    site.start_controller("--plugin=model-cache=readme_plugin:ModelCache")
    cache = {"name": "cache", "hostPath": {"path": readme.plugins()[0]["config"]["hostPath"]}}
    filler = pod_of(shell(volumeMounts=[{"name": "cache", "mountPath": "/cache"}]), volumes=[cache])

    site.up(serving(role("prefill", pod=filler), role("decode", pod=pod_of()), plugins=readme.plugins()))
    site.run_in("llm-0-prefill-0-0", "echo weights > /cache/model")

    assert site.run_in("llm-0-decode-0-0", "cat /models/model") == "weights\n"


def test_a_plugins_ready_hook_reaches_its_pod(site):
    site.start_controller("--plugin=greeter=tests.e2e.greeter:Greeter")
    listener = "echo 'read -r line; echo \"$line\" > /tmp/heard; echo ok' > /tmp/a; nc -ll -p 7000 -e sh /tmp/a & "

    site.up(serving(role(pod=pod_of(shell(listener + STAY))), plugins=[{"name": "greeter"}]))

    assert site.run_in("llm-0-server-0-0", "cat /tmp/heard") == "hello llm-0-server-0-0\n"
