"""Finds the engine's command line in a container, and adds to it."""

import re
from collections.abc import Mapping, Sequence
from contextlib import suppress
from dataclasses import dataclass
from functools import lru_cache
from typing import Any, NamedTuple

from kthena import InvalidSpecError, PodTemplate
from plugins_builtin.engines import assignments, flags, kubelet
from plugins_builtin.engines.flags import Engine, Flags, read_flags
from plugins_builtin.engines.flow import runs_several_times_at_once, steps
from plugins_builtin.engines.shell import Command, ScriptError, simple_commands
from plugins_builtin.engines.unknown import unknown, unknowns

Container = dict[str, Any]

API_SERVER_MODULE = "vllm.entrypoints.openai.api_server"
_LAUNCHERS: dict[tuple[str, str], Engine] = {
    ("vllm", "serve"): "vllm",
    ("vllm.entrypoints.cli.main", "serve"): "vllm",
    ("-m", API_SERVER_MODULE): "vllm",
    ("-m", "dynamo.vllm"): "vllm",
    ("-m", "dynamo.sglang"): "sglang",
    ("sglang", "serve"): "sglang",
    ("-m", "sglang.launch_server"): "sglang",
}
_SHELLS = ("sh", "bash", "dash", "ash", "zsh")
_ONLY_MENTION = ("echo", "printf", "grep", "pgrep", "pkill")
_STARTS_RAY = re.compile(r"\bray\s+(start|symmetric-run)\b|--ray[-_](cluster[-_]size|address)\b")
# Every pod of a role has the same script.
_commands_in = lru_cache(maxsize=16)(simple_commands)


@dataclass(frozen=True)
class EngineCommand:
    engine: Engine
    launcher: tuple[str, ...]
    """Empty when it is the image's entrypoint or a wrapper."""
    flags: Flags
    spelt: Mapping[str, str]
    """The flags that stand in the command itself and not inside a variable, with their values unexpanded."""
    container: Container
    script_end: tuple[int, int | None] | None = None
    """In a script: the script's index in the command and arguments, and where in it the engine's last word ends.

    That is nowhere if it ends within the value of a `$(NAME)`.
    """

    def has(self, flag: str) -> bool:
        return flag in self.flags.values

    def number(self, flag: str, *, least: int = 1) -> int | None:
        """`None` when the flag is not there."""
        written = self.flags.values.get(flag)
        if written is None:
            return None
        if parts := unknowns(written):
            raise InvalidSpecError(f"{flag} cannot be known: {parts[0].reason}")
        if not re.fullmatch(r"\s*[0-9]{1,6}\s*", written) or int(written) < least:
            hint = "; with no shell, only $(NAME) is expanded" if "$" in written and not self.script_end else ""
            raise InvalidSpecError(f"{flag} must be a whole number from {least}, not {written[:80]!r}{hint}")
        return int(written)

    @property
    def is_literal(self) -> bool:
        """No variable has a say in its sizes."""
        sizes = (self.spelt.get(flag, "1") for flag in flags.SIZES)
        return (
            not self.flags.hidden and self.flags.values.keys() <= self.spelt.keys() and all(map(str.isdecimal, sizes))
        )

    @property
    def uses_ray(self) -> bool:
        backends = (self.flags.values.get(flag) for flag in (flags.EXECUTOR, flags.DATA_BACKEND))
        return "ray" in backends or self.has(flags.USE_RAY) or starts_ray(self.container)

    @property
    def is_dynamo(self) -> bool:
        return any(word.startswith("dynamo.") for word in self.launcher)

    @property
    def may_be_headless(self) -> bool:
        """vLLM takes `--api-server-count 0` for `--headless`."""
        servers = self.flags.values.get(flags.API_SERVERS, "1")
        return self.has(flags.HEADLESS) or bool(self.flags.hidden) or servers == "0" or not servers.isdecimal()

    @property
    def balancing(self) -> list[str]:
        """The flags that give each pod a front end which feeds only its own ranks."""
        modes = (flags.HYBRID_BALANCING, flags.EXTERNAL_BALANCING, flags.MULTI_PORT_BALANCING, flags.DATA_RANK)
        return list(filter(self.has, modes))

    @property
    def is_balanced_outside(self) -> bool:
        """Each pod must be sent requests. Dynamo's get theirs from its own frontend, and have no API server."""
        return bool(self.balancing) and not self.has(flags.HEADLESS) and not self.is_dynamo

    def append(self, words: Sequence[str]) -> None:
        """The words must need no quoting. The kubelet expands `$(NAME)` before any shell sees it."""
        if not words:
            return
        if self.script_end is None:
            self.container.setdefault("args", []).extend(words)
            return
        index, offset = self.script_end
        if offset is None:
            raise InvalidSpecError("the engine's command ends inside a $(NAME), so no flag can be added after it")
        in_command = len(self.container.get("command", ()))
        holder, index = (
            (self.container["command"], index) if index < in_command else (self.container["args"], index - in_command)
        )
        holder[index] = f"{holder[index][:offset]} {' '.join(words)}{holder[index][offset:]}"


def starts_ray(container: Container) -> bool:
    argv = _argv(container)
    index = _script_index(argv)
    words = argv if index is None else [word.text for command in _parse(argv[index]) for word in command.words]
    return bool(_STARTS_RAY.search(" ".join(words)))


def find_command(
    container: Container, assumed: Engine | None, given: Mapping[str, str] | None = None
) -> EngineCommand | None:
    """With no launcher in sight, plain arguments are taken as those of the `assumed` engine.

    `given` has the variables that every pod gets, whatever the container's env says so far.
    """
    env = tuple(
        (str(each.get("name")), None if each.get("valueFrom") else str(each.get("value") or ""))
        for each in container.get("env", ())
    )
    # They come first wherever their place matters. Their values differ from pod to pod, and would defeat the cache.
    env = (*((name, "") for name in given or ()), *(each for each in env if each[0] not in (given or ())))
    if not container.get("command") and "vllm-openai" in str(container.get("image")):
        assumed = assumed or "vllm"
    try:
        found = _read(tuple(_argv(container)), env, tuple((given or {}).items()), assumed)
    except ScriptError as error:
        raise _unreadable(error) from None
    if found is None or (not found.launcher and starts_ray(container)):
        return None
    spelt = _spelt(tuple(_argv(container)), found.engine)
    values = found.flags.values if spelt is None else spelt
    return EngineCommand(found.engine, found.launcher, found.flags, values, container, found.script_end)


@lru_cache(maxsize=64)
def _spelt(written: tuple[str, ...], engine: Engine) -> Mapping[str, str] | None:
    """`None` if a script's launcher is itself in a variable."""
    argv = [word.replace("\0", "") for word in written]
    if (index := _script_index(argv)) is None:
        launcher = _launcher(argv)
        return read_flags(engine, argv[launcher[0] + 2 :] if launcher else argv).values
    with suppress(ScriptError):
        for command in _commands_in(argv[index]):
            if launcher := _launcher(words := [word.text for word in command.words]):
                return read_flags(engine, words[launcher[0] + 2 :]).values
    return None


class _Found(NamedTuple):
    engine: Engine
    launcher: tuple[str, ...]
    flags: Flags
    script_end: tuple[int, int | None] | None = None


# The pods of a role have the same command.
@lru_cache(maxsize=64)
def _read(
    written: tuple[str, ...], env: kubelet.Env, given: tuple[tuple[str, str], ...], assumed: Engine | None
) -> _Found | None:
    budget = kubelet.Budget()
    values = kubelet.environment(env, dict(given), budget)
    expanded = [kubelet.expand(word, values, budget) for word in written]
    argv = [word.text for word in expanded]
    index = _script_index(argv)
    if index is None:
        if launcher := _launcher(argv):
            engine = _LAUNCHERS[launcher[1]]
            return _Found(engine, launcher[1], read_flags(engine, argv[launcher[0] + 2 :]))
        return _Found(assumed, (), read_flags(assumed, argv)) if assumed else None
    commands = simple_commands(argv[index])
    launchers = {
        position: launcher
        for position, command in enumerate(commands)
        if (launcher := _launcher([word.text for word in command.words]))
    }
    if len(launchers) > 1:
        raise InvalidSpecError(f"the script starts an engine in {len(launchers)} places, and only one can be read")
    if not launchers:
        return None
    position, launcher = launchers.popitem()
    # As in `env NAME=value sh -c ...`.
    for name in (word.partition("=")[0] for word in argv[:index] if "=" in word):
        values[name] = unknown(f"the command sets {name} before it starts the shell")
    words = assignments.arguments(argv[index], commands, position, launcher[0] + 2, values, budget)
    engine, end = _LAUNCHERS[launcher[1]], expanded[index].written_offset(commands[position].words[-1].end)
    read = read_flags(engine, words)
    if flags.DATA_RANK in read.values and runs_several_times_at_once(steps(commands), position):
        read = read._replace(hidden="the script starts its ranks in a loop")
    return _Found(engine, launcher[1], read, (index, end))


def _launcher(words: Sequence[str]) -> tuple[int, tuple[str, str]] | None:
    """Its position and its two words."""
    for position in range(len(words) - 1):
        launcher = (words[position].rpartition("/")[2], words[position + 1])
        if launcher in _LAUNCHERS and words[0] not in _ONLY_MENTION:
            return position, launcher
    return None


def command_in(
    template: PodTemplate | None, name: str | None, assumed: Engine | None, injected: Mapping[str, str]
) -> EngineCommand | None:
    """The command of the role's other kind of pod, as its author wrote it, with the variables that the core adds."""
    containers = template.spec.get("containers", ()) if template else ()
    engine = next((each for each in containers if name in (None, each.get("name"))), None)
    return None if engine is None else find_command(engine, assumed, injected)


def not_found(container: Container) -> InvalidSpecError:
    return InvalidSpecError(
        f"found no vLLM or SGLang command in container {container.get('name')!r}; "
        "set `container` if another one runs the engine, or `engine` if its arguments are the engine's flags"
    )


def _argv(container: Container) -> list[str]:
    return [str(word) for key in ("command", "args") for word in container.get(key, ())]


def _script_index(argv: Sequence[str]) -> int | None:
    shell = next((index for index, word in enumerate(argv) if word.rpartition("/")[2] in _SHELLS), len(argv))
    takes_script = False
    for index in range(shell + 1, len(argv)):
        if re.fullmatch("[-+][-a-zA-Z]+", argv[index]):
            takes_script = takes_script or ("c" in argv[index] and bool(re.fullmatch("-[a-zA-Z]+", argv[index])))
        # `-o` has a value, as in `-euo pipefail`.
        elif not re.fullmatch("[-+][a-zA-Z]*[oO]", argv[index - 1]):
            return index if takes_script else None
    return None


def _parse(script: str) -> list[Command]:
    try:
        return _commands_in(script)
    except ScriptError as error:
        raise _unreadable(error) from None


def _unreadable(error: ScriptError) -> InvalidSpecError:
    return InvalidSpecError(f"the container's script cannot be read: {error}")
