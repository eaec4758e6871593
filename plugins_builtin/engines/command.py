"""Finds the engine's command line in a container, and adds to it."""

import re
from collections.abc import Sequence
from dataclasses import dataclass
from functools import lru_cache
from typing import Any

from kthena import InvalidSpecError, PodTemplate
from plugins_builtin.engines import flags
from plugins_builtin.engines.flags import Engine, Flags, read_flags
from plugins_builtin.engines.shell import ScriptError, Word, simple_commands

Container = dict[str, Any]

API_SERVER_MODULE = "vllm.entrypoints.openai.api_server"
_LAUNCHERS: dict[tuple[str, str], Engine] = {
    ("vllm", "serve"): "vllm",
    ("vllm.entrypoints.cli.main", "serve"): "vllm",
    ("-m", API_SERVER_MODULE): "vllm",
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
    container: Container
    script_end: tuple[int, int] | None = None
    """In a script: the script's index in the command and arguments, and where in it the engine's last word ends."""

    def has(self, flag: str) -> bool:
        return flag in self.flags.values

    def number(self, flag: str, *, least: int = 1) -> int | None:
        """`None` when the flag is not there."""
        written = self.flags.values.get(flag)
        if written is None:
            return None
        if not re.fullmatch("[0-9]{1,6}", written) or int(written) < least:
            raise InvalidSpecError(f"{flag} must be a literal whole number from {least}, not {written!r}")
        return int(written)

    @property
    def uses_ray(self) -> bool:
        backends = (self.flags.values.get(flag) for flag in (flags.EXECUTOR, flags.DATA_BACKEND))
        return "ray" in backends or self.has(flags.USE_RAY) or starts_ray(self.container)

    @property
    def is_balanced_outside(self) -> bool:
        """Each pod has an API server that feeds only its own ranks, so each must be sent requests."""
        modes = (flags.HYBRID_BALANCING, flags.EXTERNAL_BALANCING, flags.MULTI_PORT_BALANCING, flags.DATA_RANK)
        return any(map(self.has, modes)) and not self.has(flags.HEADLESS)

    def append(self, words: Sequence[str]) -> None:
        """The words must need no quoting. The kubelet expands `$(NAME)` before any shell sees it."""
        if not words:
            return
        if self.script_end is None:
            self.container.setdefault("args", []).extend(words)
            return
        index, offset = self.script_end
        in_command = len(self.container.get("command", ()))
        holder, index = (
            (self.container["command"], index) if index < in_command else (self.container["args"], index - in_command)
        )
        holder[index] = f"{holder[index][:offset]} {' '.join(words)}{holder[index][offset:]}"


def starts_ray(container: Container) -> bool:
    argv = _argv(container)
    index = _script_index(argv)
    words = argv if index is None else [word.text for command in _parse(argv[index]) for word in command]
    return bool(_STARTS_RAY.search(" ".join(words)))


def find_command(container: Container, assumed: Engine | None) -> EngineCommand | None:
    """With no launcher in sight, plain arguments are taken as those of the `assumed` engine."""
    argv = _argv(container)
    index = _script_index(argv)
    commands = [[Word(text, 0) for text in argv]] if index is None else _parse(argv[index])

    def holds_flags(variable: str) -> bool:
        values = [str(each.get("value", "")) for each in container.get("env", ()) if each.get("name") == variable]
        assignments = (word.text.partition("=") for command in commands for word in command)
        values += [value for name, _, value in assignments if name.removesuffix("+") == variable]
        return any(re.search(r"(^|\s)--?[a-z]", value) for value in values)

    found = []
    for command in commands:
        words = [word.text for word in command]
        for position in range(len(words) - 1):
            launcher = (words[position].rpartition("/")[2], words[position + 1])
            if launcher in _LAUNCHERS and words[0] not in _ONLY_MENTION:
                engine, end = _LAUNCHERS[launcher], None if index is None else (index, command[-1].end)
                written = read_flags(engine, words[position + 2 :], holds_flags)
                found.append(EngineCommand(engine, launcher, written, container, end))
                break
    if len(found) > 1:
        raise InvalidSpecError(f"the script starts an engine in {len(found)} places, and only one can be read")
    if found:
        return found[0]
    if not container.get("command") and "vllm-openai" in str(container.get("image")):
        assumed = assumed or "vllm"
    if assumed is None or index is not None or starts_ray(container):
        return None
    return EngineCommand(assumed, (), read_flags(assumed, argv, holds_flags), container)


def command_in(template: PodTemplate | None, name: str | None, assumed: Engine | None) -> EngineCommand | None:
    """The command of the role's other kind of pod, as its author wrote it."""
    containers = template.spec.get("containers", ()) if template else ()
    engine = next((each for each in containers if name in (None, each.get("name"))), None)
    return None if engine is None else find_command(engine, assumed)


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


def _parse(script: str) -> list[list[Word]]:
    try:
        return _commands_in(script)
    except ScriptError as error:
        raise InvalidSpecError(f"the container's script cannot be read: {error}") from None
