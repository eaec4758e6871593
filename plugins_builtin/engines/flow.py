"""Which of a script's commands are sure to have run, in the same shell, before another one."""

from collections.abc import Sequence
from itertools import takewhile
from typing import NamedTuple

from plugins_builtin.engines.shell import Command, Word

_CLOSERS = {"if": "fi", "case": "esac", "{": "}", **dict.fromkeys(("for", "select", "while", "until"), "done")}
_PREFIXES = ("then", "elif", "else", "do", "!", "time")
# These are followed by a name or a word, not by a command.
_HEADS = ("for", "select", "case")
_PIPES = ("|", "|&")
_JOINS = ("&&", "||", *_PIPES)


class Step(NamedTuple):
    words: Sequence[Word]
    """Without the keywords that lead up to the command."""
    before: str
    after: str
    """The operators on either side."""
    nested: bool
    repeats: bool
    """It is in a loop or a function."""
    chain: int
    """Shared by the commands that `&&`, `||` and `|` join at the top level, with all that they enclose."""


def steps(commands: Sequence[Command]) -> list[Step]:
    """One for each command."""
    found: list[Step] = []
    # What closes each open block, and whether it or one around it repeats.
    blocks: list[tuple[str, bool]] = []
    before, chain, defines = "\n", 0, False

    def enter(closer: str) -> None:
        nonlocal defines
        blocks.append((closer, defines or closer == "done" or bool(blocks and blocks[-1][1])))
        defines = False

    for words, after in commands:
        start = 0
        while start < len(words):
            keyword = words[start].written
            if keyword == "function":
                start, defines = start + 1, True
            elif keyword in _CLOSERS:
                enter(_CLOSERS[keyword])
                if keyword in _HEADS:
                    break
            elif blocks and keyword == blocks[-1][0]:
                blocks.pop()
            elif keyword not in _PREFIXES:
                break
            start += 1
        found.append(Step(words[start:], before, after, bool(blocks), bool(blocks and blocks[-1][1]), chain))
        if after == "(":
            enter(")")
        elif after == ")" and blocks and blocks[-1][0] == ")":
            blocks.pop()
            # `name()` begins a function, and `name=()` is an array.
            opener = found[-2].words
            defines = not words and before == "(" and not (opener and opener[-1].written.endswith("="))
        if not words and after == "\n" and before in _JOINS:
            continue
        before = after
        if not blocks and after in ";&\n":
            chain += 1
    return found


def runs_several_times_at_once(flow: Sequence[Step], index: int) -> bool:
    """It is in a loop or a function, where it or something after it is put in the background."""
    return any(step.after == "&" for step in takewhile(lambda step: step.repeats, flow[index:]))


def surely_before(flow: Sequence[Step], index: int) -> list[bool]:
    """For each step before that one."""
    background = {step.chain for step in flow if step.after == "&"}
    last_or = max((position for position in range(index + 1) if flow[position].before == "||"), default=-1)

    def is_sure(position: int, step: Step) -> bool:
        if step.nested or step.before in _PIPES or step.after in _PIPES:
            return False
        is_first = step.before not in _JOINS
        if step.chain == flow[index].chain:
            return is_first or position > last_or
        return is_first and step.chain not in background

    return [is_sure(position, step) for position, step in enumerate(flow[:index])]
