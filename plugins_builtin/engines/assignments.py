"""What a script's variables hold when it reaches one of its commands.

No condition is evaluated. A value is known only if it is the same whichever way the script goes.
"""

import re
from collections.abc import Iterator, Mapping, Sequence

from plugins_builtin.engines.expansion import fields, joined
from plugins_builtin.engines.flags import rate, rate_changed
from plugins_builtin.engines.flow import Step, steps, surely_before
from plugins_builtin.engines.kubelet import Budget
from plugins_builtin.engines.shell import Command
from plugins_builtin.engines.unknown import unknown

_NAME = re.compile(r"[A-Za-z_]\w*", re.ASCII)
_ASSIGNMENT = re.compile(r"([A-Za-z_]\w*)(\[[^]]*\])?(\+?)=(.*)", re.ASCII | re.DOTALL)
_DECLARES = ("export", "readonly", "declare", "typeset", "local")
_SETS_ITS_ARGUMENTS = ("read", "unset", "let", "mapfile", "readarray", "getopts")
# POSIX keeps an assignment that stands before one of these, and bash does not.
_SPECIAL = (":", ".", "eval", "exec", "export", "readonly", "set", "shift", "times", "trap", "unset")
_ARITHMETIC = re.compile(r"\(\((.*?)(?:\)\)|\Z)", re.DOTALL)
_CHANGES = re.compile(r"\+\+|--|<<=|>>=|(?<![=!<>])=(?!=)")
_FILLS_IF_EMPTY = re.compile(r"\$\{(\w+):=")


def arguments(
    script: str, commands: Sequence[Command], index: int, skip: int, env: Mapping[str, str], budget: Budget
) -> list[str]:
    """The words of that command after the first `skip`, as the shell passes them on."""
    flow = steps(commands)
    variables = _Variables(env, budget, frozenset(_FILLS_IF_EMPTY.findall(script)))
    for expression in filter(_CHANGES.search, _ARITHMETIC.findall(script)):
        variables.distrust(_NAME.findall(expression))
    # A loop or a function runs out of the script's order.
    for position, step in enumerate(flow):
        if step.repeats or (flow[index].repeats and position > index):
            trial = _Variables({}, budget)
            trial.run(step, surely=True)
            variables.distrust_all_of(trial)
    for step, surely in zip(flow, surely_before(flow, index), strict=False):
        variables.run(step, surely=surely)
    if variables.changed("IFS"):
        variables.lose_all("IFS=")
    return [field for word in commands[index].words[skip:] for field in fields(word.written, variables.value_of)]


class _Variables:
    def __init__(self, env: Mapping[str, str], budget: Budget, fills: frozenset[str] = frozenset()) -> None:
        self._fills = fills
        """Names in `${NAME:=default}`, which do not stay empty."""
        self._env = dict(env)
        self._budget = budget
        self._assigned: dict[str, str] = {}
        self._distrusted: dict[str, str] = {}
        """Stand-ins that no assignment replaces."""
        self._lost_by: str | None = None
        """A command that may have set any variable."""
        self._always_lost_by: str | None = None

    def value_of(self, name: str) -> str:
        value = self._assigned.get(name, self._env.get(name))
        lost_by = self._always_lost_by or (name not in self._assigned and self._lost_by)
        if name in self._distrusted:
            value = self._distrusted[name]
        elif lost_by:
            value = unknown(f"`{lost_by}` may change {name}", rate_changed(value or ""))
        elif value is None:
            value = unknown(f"{name} is not set in the container's env or the script")
        elif not value and name in self._fills:
            value = unknown(f"the script changes {name} by :=")
        return self._budget.spend(value)

    def changed(self, name: str) -> bool:
        return name in self._assigned or name in self._distrusted

    def distrust(self, names: Sequence[str]) -> None:
        self._distrusted |= {name: unknown(f"the script changes {name} by arithmetic") for name in names}

    def distrust_all_of(self, trial: "_Variables") -> None:
        self._always_lost_by = self._always_lost_by or trial._lost_by
        for name, value in trial._assigned.items():
            holds = rate_changed(f"{value} {self.value_of(name)}")
            self._distrusted[name] = unknown(f"the script changes {name} in a loop or a function", holds)

    def run(self, step: Step, *, surely: bool) -> None:
        words = [word.written for word in step.words]
        count = next((index for index, word in enumerate(words) if not _ASSIGNMENT.match(word)), len(words))
        command = [word.text for word in step.words[count:]]
        while command[:1] in (["command"], ["builtin"]):
            command, surely = command[1:], False
        name = command[0] if command else None
        # Before any other command, an assignment is only for that command's environment.
        if name is None or name in _SPECIAL:
            for word in words[:count]:
                self._assign(*self._evaluate(word, step), surely=surely and name is None)
        if name in _DECLARES:
            self._declare(name, words[len(words) - len(command) + 1 :], step, surely=surely)
        elif name == "eval" or (name in (".", "source") and not command[-1].endswith("/bin/activate")):
            self.lose_all(" ".join(command[:2]) if name != "eval" else name)
        else:
            for target in _set_by(command):
                self._assigned[target] = unknown(f"the script sets {target} with `{name}`")

    def _declare(self, name: str, words: Sequence[str], step: Step, *, surely: bool) -> None:
        # Options such as -i and -n change what later assignments mean.
        if not all(_ASSIGNMENT.match(word) or _NAME.fullmatch(word) or word in ("-a", "-r", "-x") for word in words):
            self.lose_all(name)
            return
        # All of its words are expanded before it assigns any.
        for target, value in [self._evaluate(word, step) for word in words if "=" in word]:
            self._assign(target, value, surely=surely and name != "local")

    def _evaluate(self, word: str, step: Step) -> tuple[str, str]:
        match = _ASSIGNMENT.match(word)
        assert match
        name, subscript, appends, written = match.groups()
        if subscript or (not written and step.after == "("):
            return name, unknown(f"{name} is an array")
        return name, (self.value_of(name) if appends else "") + joined(written, self.value_of)

    def _assign(self, name: str, value: str, *, surely: bool) -> None:
        if not surely and (before := self.value_of(name)) != value:
            value = unknown(f"the script may or may not change {name}", rate(before, value))
        self._assigned[name] = value

    def lose_all(self, command: str) -> None:
        # Keep the values, to tell later which of them held flags.
        self._env |= self._assigned
        self._assigned = {}
        self._lost_by = command


def _set_by(command: Sequence[str]) -> Iterator[str]:
    if command and command[0] in _SETS_ITS_ARGUMENTS:
        yield from _NAME.findall(" ".join(command[1:]))
    elif command and command[0] in ("for", "select"):
        yield from command[1:2]
    elif tuple(command[:2]) == ("printf", "-v"):
        yield from command[2:3]
