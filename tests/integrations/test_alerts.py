"""The chart's PodMonitor, and its alert rules under real promtool."""

import json
import re
from itertools import groupby

import pytest
from prometheus_client.parser import text_string_to_metric_families

from tests.support.chart import charted
from tests.support.programs import PROJECT, run
from tests.support.promtool import find_promtool

JOB = "serving/kthena-modelserving"
MINUTES = 130
SERIES = {
    "wanted": ("kthena_role_replicas", 'role="decode",state="wanted"'),
    "serving": ("kthena_role_replicas", 'role="decode",state="serving"'),
    "ready": ("kthena_condition", 'type="Ready",status="True"'),
    "stalled": ("kthena_condition", 'type="Stalled",status="True"'),
    "invalid": ("kthena_condition", 'type="SpecValid",status="False"'),
    "unreconciled": ("kthena_condition", 'type="Reconciled",status="False"'),
    "rebuilds": ("kthena_rebuilds_total", 'cause="OOMKilled"'),
    "idle": ("kthena_idle_devices", 'resource="nvidia.com/gpu"'),
}
INVALID = {"invalid": 1, "stalled": 1, "unreconciled": 1, "ready": 0}
HEALTHY = dict.fromkeys(INVALID, 0) | {"wanted": 4, "serving": 4, "ready": 1, "rollout": "Complete", "leader": "a"}
ABSENT = dict.fromkeys(HEALTHY.keys() - {"leader"})
OUTAGE = {"serving": 0, "ready": 0}
CRASH_LOOP = {minute: {"rebuilds": minute // 5} for minute in range(5, 60, 5)}

# What changes at which minute, and the minutes in which each alert then fires. No other alert may.
CASES = {
    "healthy": ({}, {}),
    "an outage": ({40: OUTAGE, 50: HEALTHY}, {"ModelDown": (43, 50)}),
    "a blip": ({40: OUTAGE, 42: HEALTHY}, {}),
    "a slow first start": ({0: ABSENT, 40: HEALTHY | OUTAGE, 65: HEALTHY}, {}),
    "a start that never ends": (
        {0: ABSENT, 40: HEALTHY | OUTAGE},
        {"ModelDown": (73, MINUTES), "ReplicasMissing": (70, MINUTES)},
    ),
    "a stop and a slow start": ({40: OUTAGE | {"wanted": 0}, 55: {"wanted": 4}, 80: HEALTHY}, {}),
    "a deletion": ({40: OUTAGE, 50: ABSENT}, {"ModelDown": (43, 51)}),
    "a broken route": ({10: {"ready": 0}, 30: HEALTHY}, {"ModelNotReady": (20, 30)}),
    "a group that finds no room": (
        {10: {"serving": 3, "ready": 0, "idle": 8}, 100: HEALTHY | {"idle": None}},
        {"ReplicasMissing": (40, 100), "DevicesIdle": (70, 101)},
    ),
    "a long rollout": ({10: {"serving": 3, "idle": 8, "rollout": "RollingOut"}}, {}),
    "a rollout past its deadline": (
        {10: {"serving": 3, "rollout": "RollingOut"}, 40: {"stalled": 1, "rollout": "ProgressDeadlineExceeded"}},
        {"ModelStalled": (45, MINUTES), "ReplicasMissing": (71, MINUTES)},
    ),
    "a rollback": (
        {10: {"stalled": 1, "rollout": "RollingBack"}, 12: {"rollout": "RolledBack"}, 30: HEALTHY},
        {"RolledBack": (13, 31)},
    ),
    "a pause and a partition": ({10: {"rollout": "Paused"}, 70: {"rollout": "Partitioned"}}, {}),
    "an invalid spec": ({10: INVALID, 40: HEALTHY}, {"ModelStalled": (15, 40)}),
    "a refused write": ({10: {"unreconciled": 1}, 40: HEALTHY}, {"ReconcileFailing": (25, 40)}),
    "a crash loop": (CRASH_LOOP, {"RebuildsRepeating": (40, 69)}),
    "a lost node": ({0: {"rebuilds": 1}, 10: {"rebuilds": 9}}, {}),
}  # fmt: skip
# Each of these needs a Prometheus to itself. The others share one, which is much quicker.
CONTROLLER_CASES = {
    "no leader": ({10: {"leader": None}, 20: {"leader": "b"}}, {"ControllerDown": (15, 20)}),
    "no controller": ({10: {"leader": None, "scraped": False}}, {"ControllerDown": (15, MINUTES)}),
    "leaders change while alerts are pending and firing": (
        {40: OUTAGE | {"stalled": 1}, 41: {"leader": None}, 42: {"leader": "b"}, 80: {"leader": None}}
        | {81: {"leader": "a"}, 90: HEALTHY},
        {"ModelDown": (43, 90), "ModelStalled": (45, 90), "ReplicasMissing": (70, 90)},
    ),
    "another install": ({0: {"job": "other/kthena-modelserving"}, 40: OUTAGE}, {"ControllerDown": (5, MINUTES)}),
}  # fmt: skip


@pytest.fixture(scope="module")
def installed():
    selected = {"enabled": True, "labels": {"release": "prometheus", "scraped": True}}
    return charted(podMonitor=selected, prometheusRule=selected)


def rules_of(objects):
    (group,) = objects["PrometheusRule"]["spec"]["groups"]
    return {rule["alert"]: rule for rule in group["rules"]}


def scrape(name, state):
    """The series of two controller pods. Only the leader has the ModelServing's."""
    job, pods = state.get("job", JOB), "ab" if state.get("scraped", True) else ""
    found = {f'kthena_leader{{job="{job}",namespace="serving",pod="{pod}"}}': pod == state["leader"] for pod in pods}
    if state["leader"]:
        common = f'job="{job}",pod="{state["leader"]}",namespace="team",name="{name}"'
        found |= {f"{metric}{{{common},{labels}}}": state.get(key) for key, (metric, labels) in SERIES.items()}
        found[f'kthena_rollout_state{{{common},state="{state["rollout"]}"}}'] = state["rollout"] and 1
    return {series: int(value) for series, value in found.items() if value is not None}


def input_series(cases):
    scrapes = [{} for _ in range(MINUTES)]
    for name, (changes, _) in cases.items():
        state = HEALTHY
        for minute in range(MINUTES):
            state = state | changes.get(minute, {})
            scrapes[minute] |= scrape(name, state)
    for series in sorted(set().union(*scrapes)):
        values = []
        for value, minutes in groupby(each.get(series) for each in scrapes):
            count = len(list(minutes))
            values += ["stale", *["_"] * (count - 1)] if value is None else [str(value)] * count
        yield {"series": series, "values": " ".join(values)}


def firing(rule, name):
    """The alert as Alertmanager would get it. An annotation can name only a label that the alert has."""
    labels = {} if "namespace" in rule["labels"] else {"namespace": "team", "name": name}
    labels |= {"role": "decode"} if "$labels.role" in str(rule) else {}
    labels |= {"resource": "nvidia.com/gpu"} if "$labels.resource" in str(rule) else {}
    annotations = {
        key: re.sub(r"\{\{ \$labels\.(\w+) \}\}", lambda match: labels[match[1]], text)
        for key, text in rule["annotations"].items()
    }
    return {"exp_labels": labels | rule["labels"], "exp_annotations": annotations}


def spans_of(cases):
    return [(f"Kthena{alert}", name, *span) for name, (_, spans) in cases.items() for alert, span in spans.items()]


def expectations(rules, spans):
    for alert, minute in {(alert, minute) for alert, _, start, end in spans for minute in (start, end - 1)}:
        names = [name for each, name, start, end in spans if each == alert and start <= minute < end]
        alerts = [firing(rules[alert], name) for name in names]
        yield {"alertname": alert, "eval_time": f"{minute}m", "exp_alerts": alerts}


def minutes_fired(spans):
    """With the first and the last minute of each span, this leaves no other minute in which an alert could fire."""
    count = f'sum by (alertname, name) (count_over_time(ALERTS{{alertstate="firing"}}[{MINUTES}m]))'
    samples = [{"labels": alert_labels(alert, name), "value": end - start} for alert, name, start, end in spans]
    return {"expr": count, "eval_time": f"{MINUTES - 1}m", "exp_samples": samples}


def selector(metric, **labels):
    return metric + "{" + ",".join(f'{key}="{value}"' for key, value in labels.items()) + "}"


def alert_labels(alert, name):
    return selector("", alertname=alert, **({} if alert == "KthenaControllerDown" else {"name": name}))


def check(installed, folder, *tests):
    # Just short of a minute, since Prometheus 2 and 3 disagree about a sample on the very edge of a window.
    tests = [test | {"interval": "59999ms"} for test in tests]
    (folder / "rules.yaml").write_text(json.dumps(installed["PrometheusRule"]["spec"]))
    (folder / "tests.yaml").write_text(json.dumps({"rule_files": ["rules.yaml"], "tests": tests}))
    assert "SUCCESS" in run(find_promtool(), "test", "rules", "tests.yaml", cwd=folder)


def test_each_alert_fires_when_it_should_and_only_then(installed, tmp_path):
    rules = rules_of(installed)
    tests = [
        {
            "name": ", ".join(cases),
            "input_series": list(input_series(cases)),
            "alert_rule_test": list(expectations(rules, spans_of(cases))),
            "promql_expr_test": [minutes_fired(spans_of(cases))],
        }
        for cases in (CASES, *({name: case} for name, case in CONTROLLER_CASES.items()))
    ]

    check(installed, tmp_path, *tests)

    assert {alert for alert, *_ in spans_of(CASES | CONTROLLER_CASES)} == rules.keys()


def test_the_real_controllers_metrics_raise_the_right_alerts_when_they_last_an_hour(installed, recorded, tmp_path):
    expected = {
        "KthenaModelDown": ["starting"],
        "KthenaModelNotReady": ["unrouted"],
        "KthenaReplicasMissing": ["starting", "overdue"],
        "KthenaRolledBack": ["rolled-back", "role-rolled-back"],
        "KthenaModelStalled": ["overdue", "invalid"],
        "KthenaReconcileFailing": ["hindered"],
        "KthenaRebuildsRepeating": ["edited"],
        "KthenaDevicesIdle": ["starting"],
        # It would fire if it did not find its series.
        "KthenaControllerDown": [],
    }
    series = [
        {
            "series": selector(sample.name, **sample.labels, job=JOB),
            "values": f"{sample.value:g}+{int(family.type == 'counter')}x62",
        }
        for family in text_string_to_metric_families(recorded.metrics)
        for sample in family.samples
        if sample.name in str(rules_of(installed))
    ]
    samples = [{"labels": alert_labels(alert, name), "value": 1} for alert in expected for name in expected[alert]]
    fired = {"expr": 'max by (alertname, name) (ALERTS{alertstate="firing"})', "eval_time": "61m"}

    check(installed, tmp_path, {"input_series": series, "promql_expr_test": [fired | {"exp_samples": samples}]})

    assert expected.keys() == rules_of(installed).keys()


def test_the_page_describes_each_alert(installed):
    described = re.findall(r"^\| `(Kthena\w+)` \| (\w+) \| (\w+) \|", (PROJECT / "docs/gitops.md").read_text(), re.M)

    assert described == [(name, rule["labels"]["severity"], rule["for"]) for name, rule in rules_of(installed).items()]


def test_the_pod_monitor_finds_the_controller_and_keeps_each_model_servings_namespace(installed):
    monitor, pod = installed["PodMonitor"], installed["Deployment"]["spec"]["template"]

    (endpoint,) = monitor["spec"]["podMetricsEndpoints"]

    assert monitor["spec"]["selector"] == {"matchLabels": pod["metadata"]["labels"]}
    assert endpoint["port"] in [port["name"] for port in pod["spec"]["containers"][0]["ports"]]
    assert endpoint["honorLabels"] is True
    # prometheus-operator names the job after the PodMonitor.
    assert "{namespace}/{name}".format(**monitor["metadata"]) == JOB
    for kind in ("PodMonitor", "PrometheusRule"):
        assert installed[kind]["metadata"]["labels"] == pod["metadata"]["labels"] | {
            "release": "prometheus", "scraped": "true"
        }  # fmt: skip
    assert rules_of(installed)["KthenaControllerDown"]["labels"]["namespace"] == "serving"


def test_alerts_can_be_labelled_left_out_and_given_another_job(installed):
    options = {"enabled": True, "alertLabels": {"tier": 1}, "disabled": ["KthenaDevicesIdle"], "job": "mine"}

    objects = charted(podMonitor=None, prometheusRule=options)

    assert "PodMonitor" not in objects
    assert rules_of(installed).keys() - rules_of(objects).keys() == {"KthenaDevicesIdle"}
    for rule in rules_of(objects).values():
        assert rule["labels"]["tier"] == "1"
        assert set(re.findall(r'kthena_\w+(?:\{job="([^"]*)")?', rule["expr"])) == {"mine"}
    with pytest.raises(AssertionError, match=r"prometheusRule\.disabled: there is no alert KthenaIdle"):
        charted(prometheusRule={"enabled": True, "disabled": ["KthenaIdle"]})
