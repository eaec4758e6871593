"""Finding plugins, refusing the faulty ones, and what the operator may decide."""

import functools
import sys

import pytest
from pydantic import SecretStr, field_validator

from kthena import ConfigModel, Kind, Live, Plugin, container, hookimpl, set_env
from kthena.plugins.registry import DEFAULT_PLUGINS, Registry
from kthena.testing import Rejected, render
from tests.support.specs import plugin, serving
from tests.unit.command_line import kthena


class Mount(ConfigModel):
    path: str
    """Where it goes."""


class Audit(Plugin):
    """Tells pods where to report."""

    reads = (Kind("v1", "Node", "nodes", namespaced=False),)
    level: Live[int] = 1
    """How much."""
    mounts: list[Mount] = []

    class Settings(ConfigModel):
        token: SecretStr = SecretStr("none")
        port: int = 80

    @hookimpl
    def on_pod_create(self, pod):
        print("debugging")
        set_env(container(pod), "AUDIT", f"{self.settings.token.get_secret_value()}:{self.settings.port}")


AUDIT = f"--plugin=audit={__name__}:Audit"


def listing(*flags):
    return {each["name"]: each for each in kthena("plugins", "-o", "json", *flags).json}


def audit_of(manifest, *flags):
    pod = kthena("render", "-", "-ojson", AUDIT, *flags, stdin=manifest).json["items"][-1]
    return {each["name"]: each["value"] for each in container(pod)["env"]}.get("AUDIT")


@pytest.fixture
def install(tmp_path, monkeypatch):
    """Puts a distribution with one module on the path."""
    monkeypatch.syspath_prepend(tmp_path)
    modules = []

    def install(distribution, name, source, target="Fine"):
        folder = tmp_path / f"{distribution}-2.5.dist-info"
        folder.mkdir()
        (folder / "METADATA").write_text(f"Name: {distribution}\nVersion: 2.5\n")
        (folder / "entry_points.txt").write_text(f"[kthena.plugins]\n{name} = {distribution}:{target}\n")
        (tmp_path / f"{distribution}.py").write_text(source)
        modules.append(distribution)

    yield install
    for module in modules:
        sys.modules.pop(module, None)


FINE = "import kthena\nprint('loading')\nclass Fine(kthena.Plugin): ..."


def test_a_plugin_that_does_not_load_affects_only_the_chains_that_list_it(install):
    install("acme_fine", "fine", FINE, "Fine [gpu]")
    install("acme_import", "no-import", "import not_installed")
    install("acme_exit", "exits", "raise SystemExit(3)")
    install("acme_class", "no-class", FINE, "Gone")
    install("acme_one", "taken", FINE)
    install("acme_two", "taken", FINE)
    causes = {
        "no-import": "failed to import acme_import:Fine: ModuleNotFoundError: No module named 'not_installed'",
        "exits": "failed to import acme_exit:Fine: SystemExit: 3",
        "no-class": "failed to import acme_class:Gone: AttributeError: module 'acme_class' has no attribute 'Gone'",
        "taken": "is claimed by acme_one and acme_two; remove all but one",
    }

    listed = listing()
    assert listed["fine"] == {
        "name": "fine",
        "distribution": "acme_fine",
        "version": "2.5",
        "default": False,
        "hooks": [],
        "error": None,
    }
    rows = {line.split()[0]: line.split(maxsplit=3) for line in kthena("plugins").out.splitlines()}
    assert rows["NAME"] == ["NAME", "DISTRIBUTION", "VERSION", "HOOKS"]
    assert rows["exits"] == ["exits", "acme_exit", "2.5", f"ERROR: plugin 'exits' {causes['exits']}"]
    assert kthena("validate", "-", stdin=serving(plugins=[plugin("fine")])).out == "llm: valid\n"
    assert kthena("validate", "-", stdin=serving(plugins=list(map(plugin, causes)))).errors == [
        f"<stdin>:1: spec.plugins[{index}].name: plugin {name!r} {cause}"
        for index, (name, cause) in enumerate(causes.items())
    ]
    assert kthena("plugins", "taken").errors == [listed["taken"]["error"]]


def plain(self, pod): ...
def misspelt(self, pods): ...
def defaulted(self, pod=None): ...
def keyword(self, *, pod): ...
def selfless(pod, ctx): ...
async def coroutine(self, pod): ...
def generator(self, pod):
    yield


def marked(function, **options):
    return hookimpl(**options)(type(function)(function.__code__, {}, argdefs=function.__defaults__))


class FussySettings(ConfigModel):
    def model_post_init(self, context):
        raise OSError("no licence server")


@pytest.mark.parametrize(
    ("members", "cause"),
    [
        ({"on_pod_creat": marked(plain)}, "on_pod_creat is not a hook; did you mean 'on_pod_create'?"),
        ({"on_pod_create": marked(misspelt)}, "on_pod_create has no argument 'pods'; did you mean 'pod'?"),
        ({"on_pod_create": plain}, "on_pod_create is named like a hook but lacks @hookimpl"),
        ({"on_pod_create": functools.cache(marked(plain))}, "on_pod_create must be a plain method"),
        ({"on_pod_create": marked(selfless)}, "on_pod_create must take self as its first argument"),
        ({"on_pod_create": marked(plain, tryfirst=True)}, "cannot be tryfirst: spec.plugins sets the order"),
        ({"on_pod_create": marked(plain, trylast=True)}, "cannot be trylast: spec.plugins sets the order"),
        ({"on_pod_create": marked(defaulted)}, "must take 'pod' as a plain argument with no default"),
        ({"on_pod_create": marked(keyword)}, "must take 'pod' as a plain argument with no default"),
        ({"on_pod_create": marked(coroutine)}, "on_pod_create cannot be async: it is a pure hook"),
        ({"on_pod_create": marked(plain, wrapper=True)}, "on_pod_create is a wrapper, so it must yield"),
        ({"on_pod_create": marked(generator, hookwrapper=True)}, "must use wrapper=True, not hookwrapper=True"),
        ({"on_pod_ready": marked(generator, wrapper=True)}, "on_pod_ready cannot be a wrapper"),
        ({"on_pod_ready": marked(coroutine, wrapper=True)}, "on_pod_ready cannot be a wrapper"),
        ({"on_pod_ready": marked(generator)}, "on_pod_ready must not yield"),
        ({"on_pod_ready": marked(plain), "again": marked(plain, specname="on_pod_ready")}, "is implemented twice"),
        ({"reads": ["nodes"]}, "reads must be a class-level tuple of kthena.Kind"),
    ],
)
def test_what_would_mislead_is_refused_at_load(members, cause):
    faulty = type("Faulty", (Plugin,), {"__module__": __name__})
    for name, member in members.items():
        setattr(faulty, name, member)
    error = Registry({"faulty": faulty}).get("faulty").error
    assert error.startswith("plugin 'faulty' cannot be loaded: ") and error.endswith(cause)


@pytest.mark.parametrize(
    ("members", "warning"),
    [
        ({"replaceable": (Kind("batch/v1", "Job", "jobs"),)}, "replaceable has jobs.batch, which is not in writes"),
        ({"takes_no_scope": ["roles"]}, "takes_no_scope declares nothing, as it is not a class-level bool or str"),
        ({"on_pod_drain": plain}, "on_pod_drain is named like a hook but lacks @hookimpl"),
    ],
)
def test_a_mistake_with_a_name_that_the_first_release_lacked_is_a_warning(members, warning, caplog):
    doubtful = type("Doubtful", (Plugin,), {"__module__": __name__, **members})
    assert Registry({"doubtful": doubtful}).get("doubtful").error is None
    assert caplog.messages == [f"plugin 'doubtful': {warning}"]


def test_settings_and_config_that_crash_are_blamed_on_their_plugin():
    class BadSettings(Plugin):
        class Settings(FussySettings): ...

    class BadConfig(Plugin):
        size: int = 1

        @field_validator("size")
        @classmethod
        def divide(cls, size):
            return 1 // size

    assert (
        Registry({"bad": BadSettings}).get("bad").error
        == "plugin 'bad' failed to read its settings: OSError: no licence server"
    )
    with pytest.raises(Rejected, match=r"plugins\[0\].config: plugin 'bad' failed to read it: ZeroDivisionError"):
        render(serving(plugins=[plugin("bad", size=0)]), {"bad": BadConfig})


def test_a_plugin_that_rewrites_the_chain_cannot_be_a_default():
    class Expander(Plugin):
        @hookimpl
        def expand_chain(self): ...

    assert "cannot be a default" in Registry({"expander": Expander}, defaults=["expander"]).get("expander").error


def test_plugins_describes_one_with_its_fields_and_schema():
    text = kthena("plugins", "audit", AUDIT).out
    lines = [" ".join(line.split()) for line in text.splitlines()]

    assert lines[:5] == ["audit (--plugin)", "Tells pods where to report.", "", "Hooks: on_pod_create", "Reads: nodes"]
    assert lines[lines.index("Config:") + 2 :][:3] == [
        *(
            "level (live) integer 1 How much.",
            "mounts list of object []",
            "mounts[].path string required Where it goes.",
        )
    ]
    assert "port integer 80" in lines[lines.index("Operator settings:") :]
    details = kthena("plugins", "audit", AUDIT, "-ojson").json
    assert (details["schema"], details["liveFields"]) == (Audit.model_json_schema(), ["level"])
    assert "get/list/watch pods" in kthena("plugins", "endpoint-picker", "-ojson").json["grants"]
    assert kthena("plugins", "content-hsh").errors == [
        "no plugin 'content-hsh' is installed; did you mean 'content-hash'?"
    ]


def test_every_built_in_loads_and_can_be_described():
    built_in = [name for name, each in listing().items() if each["distribution"] == "kthena"]
    assert set(DEFAULT_PLUGINS) < set(built_in)
    assert {name: result.err for name in built_in if (result := kthena("plugins", name)).code} == {}


def test_the_plugin_flag_loads_a_file_from_the_working_directory(tmp_path, monkeypatch):
    (tmp_path / "acme_draft.py").write_text(FINE)
    monkeypatch.chdir(tmp_path)
    listed = listing("--plugin=draft=acme_draft:Fine", "--plugin=content-hash=acme_draft:Fine", "--plugin=path=os:path")
    del sys.modules["acme_draft"]

    assert listed["draft"]["error"] is None
    assert "is claimed by --plugin and kthena" in listed["content-hash"]["error"]
    assert "is not a subclass of kthena.Plugin" in listed["path"]["error"]
    assert "expected NAME=module:Class" in kthena("plugins", "--plugin=draft.py").errors[0]


def test_allow_plugins_keeps_the_others_from_being_imported(install):
    install("acme_fine", "fine", FINE)
    flag = "--allow-plugins=demo-pod-tweaks"

    loaded = {name for name, each in listing(flag).items() if not each["error"]}
    assert loaded == {"demo-pod-tweaks", *DEFAULT_PLUGINS}
    assert kthena("validate", "-", flag, stdin=serving(plugins=[plugin("fine")])).errors == [
        "<stdin>:1: spec.plugins[0].name: plugin 'fine' is not in the controller's --allow-plugins"
    ]
    assert "acme_fine" not in sys.modules
    assert kthena("plugins", "--allow-plugins=fin").errors == [
        "--allow-plugins: no plugin 'fin' is installed; did you mean 'fine'?"
    ]


def test_default_plugins_replaces_the_end_of_every_chain():
    assert audit_of(serving()) is None
    assert audit_of(serving(), "--default-plugins=audit, content-hash") == "none:80"
    bare = kthena("render", "-", "-ojson", "--default-plugins=", stdin=serving()).json
    assert [each["kind"] for each in bare["items"]] == ["ControllerRevision", "Pod"]


@pytest.fixture
def settings(tmp_path):
    def write(text):
        (tmp_path / "settings.yaml").write_text(text)
        return f"--plugin-settings={tmp_path}/settings.yaml"

    return write


def test_settings_reach_the_plugin_with_secrets_from_files_and_stay_out_of_the_revision(settings, tmp_path):
    (tmp_path / "token").write_bytes(b"\xef\xbb\xbfs3cret\r\n")
    flag = settings("audit:\n  settings: {token: {fromFile: token}, port: 81}\ncontent-hash:\n  settings:\n")
    manifest = serving(plugins=[plugin("audit")])

    assert audit_of(manifest, flag) == "s3cret:81"
    revisions = [
        kthena("render", "-", "-ojson", AUDIT, *flags, stdin=manifest).json["items"][0] for flags in ([], [flag])
    ]
    assert revisions[0] == revisions[1]
    assert "s3cret" not in kthena("plugins", "audit", AUDIT, flag).out


def test_a_mandatory_plugin_runs_in_every_chain_and_cannot_be_scoped_away(settings):
    flag = settings("audit: {mandatory: true}")

    assert audit_of(serving(), flag, "--default-plugins=", "--allow-plugins=") == "none:80"
    scoped = serving(plugins=[plugin("audit", {"target": "Worker"})])
    assert kthena("validate", "-", AUDIT, flag, stdin=scoped).errors[-1] == (
        "<stdin>:1: spec.plugins[0].scope: the operator made 'audit' mandatory, so it cannot have a scope"
    )
    assert kthena("plugins", AUDIT, settings("audit: {mandatory: true, settings: {port: s3cret}}")).errors == [
        "--plugin-settings: the mandatory plugin 'audit' has bad --plugin-settings: "
        "audit.settings.port: must be a whole number"
    ]


def test_mistakes_in_the_settings_file_come_at_once_with_their_lines(settings, tmp_path):
    flag = settings("audit:\n  mandatry: true\n  settings:\n    token: {fromFile: gone}\nkueue: false\n")
    assert [line.replace(f"{tmp_path}/", "") for line in sorted(kthena("plugins", AUDIT, flag).errors)] == [
        "settings.yaml:2: audit.mandatry: unknown field; did you mean 'mandatory'?",
        "settings.yaml:4: audit.settings.token.fromFile: gone: No such file or directory",
        "settings.yaml:5: kueue: must be a mapping",
    ]
    assert "no plugin 'audt' is installed; did you mean 'audit'?" in kthena("plugins", AUDIT, settings("audt:")).err
    assert (
        "audit.settings.prot: unknown field"
        in listing(AUDIT, settings("audit: {settings: {prot: 1}}"))["audit"]["error"]
    )
