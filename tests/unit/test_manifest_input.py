"""Reading manifests as people save them, and saying where they are wrong."""

import codecs
import functools
import json
import logging
import random
import runpy
import tracemalloc

import pytest
import yaml

from kthena.api.problems import UserError
from kthena.cli.log_setup import configure_logs
from kthena.cli.offline import errors_in
from kthena.cli.output import Format, to_yaml
from kthena.manifests import values
from kthena.manifests.documents import MAX_BYTES, read_documents
from kthena.manifests.files import read_manifests
from kthena.plugins.registry import Registry
from tests.support.specs import plugin, role, rolling, serving, template
from tests.unit.command_line import kthena

REGISTRY = Registry()
NOT_TEXT = "is not UTF-8, or UTF-16 with a byte-order mark; save the file as UTF-8"
MANIFEST = """\
apiVersion: workload.serving.volcano.sh/v1alpha1
kind: ModelServing
metadata:
  name: llm
spec:
  replicas: 1
  template:
    roles:
      - name: server
        workerReplicas: 0
        entryTemplate:
          spec:
            containers:
              - name: main
                image: app:v1
                env:
                  - name: GREETING
                    value: café 😀
                args:
                  - |
                    echo one
                    \techo two
"""
OBJECT = yaml.safe_load(MANIFEST)
CONTAINER = "spec.template.roles[0].entryTemplate.spec.containers[0]"
OTHER = "apiVersion: v1\nkind: ConfigMap\nmetadata: {name: other}\n"


def as_kubectl_prints_it():
    stored = yaml.safe_load(MANIFEST)
    stored["metadata"] |= {
        "namespace": "default",
        "uid": "7f3a",
        "generation": 4,
        "resourceVersion": "812",
        "creationTimestamp": "2030-01-31T12:00:00Z",
        "managedFields": [{"manager": "kubectl", "fieldsV1": {"f:spec": {".": {}}}}],
        "annotations": {"kubectl.kubernetes.io/last-applied-configuration": json.dumps(OBJECT) + "\n"},
    }
    stored["spec"] |= {"schedulerName": "volcano", "recoveryPolicy": "RoleRecreate"}
    stored["spec"]["template"]["roles"][0] |= {"replicas": 1, "maxUnavailable": 1}
    stored["status"] = {"replicas": 7, "updateRevision": "5c8649477c"}
    return yaml.safe_dump({"apiVersion": "v1", "kind": "List", "items": [stored], "metadata": {"resourceVersion": ""}})


SAVED = {
    "crlf": MANIFEST.replace("\n", "\r\n"),
    "no-last-newline": MANIFEST.rstrip("\n"),
    "bom": codecs.BOM_UTF8 + MANIFEST.encode(),
    "powershell": codecs.BOM_UTF16_LE + MANIFEST.replace("\n", "\r\n").encode("utf-16-le"),
    "utf-16-be": codecs.BOM_UTF16_BE + MANIFEST.encode("utf-16-be"),
    "joined-with-cat": f"\ufeff{OTHER}---\n\ufeff{MANIFEST}",
    "json-escaped": json.dumps(OBJECT, sort_keys=True),
    "json-tabs": json.dumps(OBJECT, indent="\t", ensure_ascii=False),
    "json-stream": json.dumps(yaml.safe_load(OTHER)) + json.dumps(OBJECT),
    "documents": f"---\n# nothing\n---\n{OTHER}---\n\n--- # ours\n{MANIFEST}...\n---\n",
    "merge-keys": MANIFEST.replace("  name: llm", "  <<: [{name: llm}, {name: other}]").replace(
        "workerReplicas: 0", "<<: &counts {workerReplicas: 0, replicas: 1}\n        <<: *counts"
    ),
    "nested-list": json.dumps(
        {"kind": "List", "items": [{"kind": "List", "items": [OBJECT]}, {"kind": "List", "items": None}]}
    ),
    "typed-list": json.dumps(
        {
            "apiVersion": OBJECT["apiVersion"],
            "kind": "ModelServingList",
            "items": [{k: OBJECT[k] for k in ("metadata", "spec")}],
        }
    ),
    "kubectl-get": as_kubectl_prints_it(),
}


@functools.cache
def plain_result():
    return kthena("render", "-", stdin=MANIFEST)


def errors(text):
    try:
        return errors_in(read_manifests(text if isinstance(text, bytes) else text.encode(), "f"), REGISTRY)
    except UserError as error:
        return str(error).splitlines()


def read(text):
    (document,) = read_documents(text.encode(), "f")
    assert document.errors == []
    return document.value


@pytest.mark.parametrize("form", SAVED)
def test_every_saved_form_renders_the_same(form):
    (container,) = list(yaml.safe_load_all(plain_result().out))[-1]["spec"]["containers"]
    assert (container["args"], container["env"][0]["value"]) == (["echo one\n\techo two\n"], "café 😀")
    assert kthena("render", "-", stdin=SAVED[form]) == plain_result()


# The values are those that kubectl 1.34 gives.
@pytest.mark.parametrize(
    ("written", "value"),
    [
        *((text, text) for text in ("2030-01-31", "2030-01-31T10:00:00Z", "1:30", "1,000", "_1", "._5", "1e400")),
        *((text, text) for text in ("yEs", "=", "<<", "0x", "v1.10")),
        *[
            ("y", True),
            ("Off", False),
            ("~", None),
            ("017", 15),
            ("0o17", 15),
            ("08", 8),
            ("0x1F", 31),
            ("1_000", 1000),
        ],
        *[("1e3", 1000), ("1.0", 1), ("1.10", 1.1), ("1e100", 1e100), ("'1'", "1"), ("!!str 1", "1"), ("! 1", "1")],
        *[('!!int "1"', 1), ("!!binary aGk=", "hi"), ("{1: a, y: b}", {"1": "a", "true": "b"})],
        ("{<<: {a: 2}, a: 1}", {"a": 1}),
        ("{a: 1, <<: {a: 2}}", {"a": 2}),
        ("{<<: [{a: 1}, {a: 2}]}", {"a": 1}),
        ("{<<: {a: 1}, <<: {a: 2}}", {"a": 2}),
        ('{"<<": {a: 1}}', {"<<": {"a": 1}}),
    ],
)
def test_values_are_read_as_kubectl_reads_them(written, value):
    assert repr(read(f"v: {written}")["v"]) == repr(value)


def test_json_strings_are_not_folded_as_yaml_would():
    assert read('{"v": ["a\x85b", "\x7f", "\u2028 x", "\\ud83d", "\\"", "1"]}')["v"] == [
        *("a\x85b", "\x7f", "\u2028 x", "\ufffd", '"', "1")
    ]


def test_what_is_printed_reads_back_unchanged():
    pieces = [
        *"019eExo_.+-:#'\"\\ \t\n~yN<é",
        "true",
        "null",
        "2030-01-31",
        ".inf",
        "\x1b",
        "\x85",
        "\u2028",
        "---",
        "😀",
    ]
    rng = random.Random(1)
    texts = ["".join(rng.choices(pieces, k=rng.randrange(5))) for _ in range(3000)]
    printed = to_yaml([{text: text for text in texts}])
    assert printed.isascii() and "\x1b" not in printed
    assert read(printed) == {text: text for text in texts}


def test_all_errors_come_at_once_in_line_order():
    broken = (
        MANIFEST.replace("  replicas: 1", '  replicas: "2"\n  recoveryPolicy: none\n  plugins: [{name: content-hsh}]')
        .replace("name: server", "name: Server")
        .replace("workerReplicas: 0", "workerReplica: 0")
        .replace("image: app:v1", "image: app:v1\n                image: app:v2\n                comand: [serve]")
        .replace("café 😀", "8000")
    )
    assert errors(broken) == [
        "f:6: spec.replicas: must be a whole number; remove the quotes",
        "f:7: spec.recoveryPolicy: must be 'ServingGroupRecreate', 'RoleRecreate' or 'None'",
        "f:8: spec.plugins[0].name: no plugin 'content-hsh' is installed; did you mean 'content-hash'?",
        "f:11: spec.template.roles[0].name: must start with a letter and be at most 12 of a-z, 0-9 and '-'",
        "f:12: spec.template.roles[0].workerReplica: unknown field; did you mean 'workerReplicas'?",
        f"f:18: {CONTAINER}.image: repeats the key on line 17; keep one",
        f"f:19: {CONTAINER}.comand: unknown field; did you mean 'command'?",
        f"f:22: {CONTAINER}.env[0].value: must be a string; put it in quotes",
    ]


@pytest.mark.parametrize(
    ("old", "new", "error"),
    [
        ("  name: llm", "\tname: llm", "4: is indented with a tab; YAML needs spaces"),
        ("        workerR", "\tworkerR", "10: is indented with a tab"),
        ("                image", "\timage", "15: is indented with a tab"),
        ("- name: main", "-\tname: main", "14: has a tab in column 16; YAML needs spaces"),
        ("café 😀", "no", f"18: {CONTAINER}.env[0].value: must be a string; put it in quotes"),
        ("café 😀", ".inf", f"18: {CONTAINER}.env[0].value: is not a value that JSON can hold"),
        ("café 😀", "{{ .Values.greeting }}", f"18: {CONTAINER}.env[0].value: a key must be text; is this a template"),
        ("café 😀", "*greeting", f"18: {CONTAINER}.env[0].value: *greeting has no finished anchor before it"),
        ("café 😀", "\x1b[31m", "18: holds the control character U+001B; remove it"),
        (
            "café 😀",
            '"open',
            "22: is not valid YAML: found unexpected end of stream "
            "(while scanning a quoted scalar that starts on line 18)",
        ),
        ("- name: GREETING", "- nam: GREETING", f"17: {CONTAINER}.env[0].nam: unknown field; did you mean 'name'?"),
        ("- name: GREETING", "  name: GREETING", f"16: {CONTAINER}.env: must be a list; start each item with '- '"),
        ("- name: main", "- tty: true", f"14: {CONTAINER}.name: is required"),
        ("containers:", "container:", f"13: {CONTAINER[:-4]}: unknown field; did you mean 'containers'?"),
        ("image: app:v1", "command: [echo a: b]", f"15: {CONTAINER}.command[0]: must be a string; put it in quotes if"),
        ("image: app:v1", "command: [sh, ~]", f"15: {CONTAINER}.command[1]: must be a string, but is empty"),
        ("image: app:v1", "tty: 'true'", f"15: {CONTAINER}.tty: must be true or false; remove the quotes"),
        (
            "image: app:v1",
            "livenessProbe: {tcpSocket: {port: [1]}}",
            f"15: {CONTAINER}.livenessProbe.tcpSocket.port: must",
        ),
        (
            "image: app:v1",
            "resources: {limits: {memory: 8GB}}",
            f"15: {CONTAINER}.resources.limits.memory: '8GB' is not a",
        ),
        (
            "  name: llm",
            "  name: llm\n  labels:\n    a: b\n    a.b/c: 1.10",
            "7: metadata.labels.a.b/c: must be a string",
        ),
        ("kind: ModelServing", "kind: Modelserving", "2: kind: did you mean 'ModelServing'?"),
        ("kind: ModelServing", "kind: ModelSevring", "2: kind: did you mean 'ModelServing'?"),
        ("kind: ModelServing", "kind: ModelServer", " holds no ModelServing, only 'ModelServer'"),
        ("v1alpha1", "v1", "1: apiVersion: must be workload.serving.volcano.sh/v1alpha1"),
        ("apiVersion: ", "apiVersion:\xa0", "1: is not valid YAML; replace the non-breaking or invisible space"),
        ("apiVersion", "```yaml\napiVersion", "1: is not valid YAML; remove the Markdown fence"),
        (MANIFEST, "// saved\n" + json.dumps(OBJECT, indent=1), "1: is not valid JSON; remove the comment"),
        ("  replicas: 1", "  {{- if .Values.big }}\n  replicas: 1", "6: spec: a key must be text; is this a template"),
        (MANIFEST, "# nothing", " is empty; expected a ModelServing"),
        (MANIFEST, "[1]", "1: kind: is required; this is not a Kubernetes object"),
        (MANIFEST, f"{MANIFEST}---\n{MANIFEST}", "27: metadata.name: is already used at f:4"),
    ],
    ids=lambda text: ascii(text[:24]),
)
def test_one_mistake_gets_one_error_with_its_place(old, new, error):
    (found,) = errors(MANIFEST.replace(old, new))
    assert found.startswith(f"f:{error}")


def test_a_file_in_another_encoding_is_named_as_such():
    assert errors(MANIFEST.encode("cp1252", "ignore")) == [f"f:18: {NOT_TEXT}"]
    for encoding in ("utf-16-le", "utf-32"):
        assert errors(OTHER.encode(encoding)) == [f"f:1: holds the control character U+0000, so it {NOT_TEXT}"]


def test_lines_are_known_in_json_in_lists_and_through_aliases():
    listed = json.dumps({"kind": "List", "items": [yaml.safe_load(OTHER), OBJECT]}, indent=1)
    assert errors(listed.replace('"replicas": 1', '"replicas": 1,\n"replicas": -1')) == [
        "f:19: items[1].spec.replicas: repeats the key on line 18; keep one",
        "f:19: spec.replicas: must be 0 or more",
    ]
    shared = MANIFEST.replace("entryTemplate:", "entryTemplate: &pod").replace("image:", "imag:")
    assert [error.split(": ")[:2] for error in errors(shared + "        workerTemplate: {<<: *pod}\n")] == [
        ["f:15", f"{CONTAINER}.imag"],
        ["f:15", f"{CONTAINER.replace('entry', 'worker')}.imag"],
    ]


def test_limits_are_stated(monkeypatch):
    laughs = "a0: &a0 [x]\n" + "".join(f"a{n + 1}: &a{n + 1} [{f'*a{n},' * 9}]\n" for n in range(12))
    assert errors(laughs) == ["f:7: aliases expand past the limit of 200,000 values"]
    assert errors(f"a: &a\n  ? {'k' * 1_000_000}\n  : 1\nb: [{'*a,' * 100}]")[0].startswith("f:4: aliases expand past")
    assert errors(b" " * (MAX_BYTES + 1)) == ["f: is larger than the limit of 16 MiB"]
    for deep in (
        "[" * 5000,
        '{"a":' * 150 + "1" + "}" * 150,
        f"- &a {'[' * 60}{']' * 60}\n".replace("\n", f"\n- {'[' * 60}*a"),
    ):
        assert errors(deep)[0].endswith(": is nested deeper than the limit of 100")
    monkeypatch.setattr(values, "MAX_VALUES", 1000)
    assert errors("- 1\n" * 1000) == ["f:1000: is past the limit of 1,000 keys and values in a file"]


@pytest.mark.parametrize(
    ("manifest", "path"),
    [
        (serving(replicas=2_000_000_000), "spec.replicas"),
        (serving(role(replicas=2_000_000_000)), "spec.template.roles"),
        (serving(role(workers=1, workerReplicas=2_000_000_000), replicas=0), "spec.template.roles"),
    ],
)
def test_an_absurd_count_is_refused_without_memory_growing(manifest, path):
    plain_result()
    tracemalloc.start()
    try:
        (error,) = kthena("render", "-", stdin=manifest).errors
        peak = tracemalloc.get_traced_memory()[1]
    finally:
        tracemalloc.stop()
    assert error.startswith(f"<stdin>:1: {path}: asks for 2,000,000,00")
    assert error.endswith("ModelServing may have at most 50,000" if path == "spec.replicas" else "at most 5,000")
    assert peak < 20_000_000


def test_text_from_a_manifest_cannot_drive_the_terminal_or_forge_a_line():
    odd = "\x1b[2J\x9b\u202e\nllm: valid"
    (error,) = kthena("validate", "-", stdin=serving(**{odd: 1})).errors
    assert error.startswith(r"<stdin>:1: spec.\x1b[2J\x9b\u202e\nllm: valid: unknown field")
    manifest = serving(plugins=[plugin("demo-pod-tweaks", annotations={"note": odd})])
    for flags in ((), ("--explain",), ("-o", "json")):
        out = kthena("render", "-", *flags, stdin=manifest).out
        assert out.isascii() and "\x1b" not in out and "\nllm: valid" not in out
    assert json.loads(out)["items"][-1]["metadata"]["annotations"]["note"] == odd


@pytest.mark.parametrize("style", Format)
def test_a_log_record_is_one_line_whatever_it_quotes(style, capsys, monkeypatch):
    monkeypatch.setattr(logging.root, "handlers", [])
    monkeypatch.setattr(logging.root, "level", logging.root.level)
    configure_logs(style, logging.NOTSET)
    logging.getLogger("kthena.test").warning("pod %s", "\x1b[2J\nforged")

    (line,) = capsys.readouterr().err.splitlines()
    assert "\x1b" not in line and r"[2J\nforged" in line


def test_junk_in_any_field_is_never_a_crash():
    pod = template(env=[{"name": "A"}], resources={"limits": {"cpu": 1}}, pod={"initContainers": [{"name": "init"}]})
    whole = serving(
        role(pod=pod | {"metadata": {"labels": {"a": "b"}}}),
        plugins=[plugin("demo-pod-tweaks", {"roles": ["server"]}, env=[{"name": "B"}])],
        rolloutStrategy=rolling(maxUnavailable=1),
        group={"gangPolicy": {"minRoleReplicas": {"server": 1}}},
    )

    def with_junk(value):
        yield from (0, "", [None], {"a": []})
        for key in range(len(value)) if isinstance(value, list) else value if isinstance(value, dict) else ():
            for junk in with_junk(value[key]):
                copy = value.copy()
                copy[key] = junk
                yield copy

    verdicts = [errors(json.dumps(manifest)) for manifest in with_junk(whole)]
    assert sum(map(bool, verdicts)) > 0.8 * len(verdicts) > 100
    assert max(map(len, verdicts)) <= 4


def test_the_table_of_pod_fields_is_what_its_tool_generates(pytestconfig):
    tool = runpy.run_path(pytestconfig.rootpath / "tools" / "pod_fields.py")
    assert tool["TARGET"].read_text() == tool["generate"]()


@pytest.mark.parametrize(
    ("text", "cause"),
    [
        (b'{\n\t"kind": "a"\n\t"b": "c"\n}', "f:3: is not valid YAML: did not find expected ',' or '}'"),
        (b'{\n\t// why\n\t"kind": "a"\n}', "f:2: is not valid JSON; remove the comment"),
    ],
)
def test_the_tabs_of_broken_json_are_not_blamed(text, cause):
    assert errors(text)[0].startswith(cause)
