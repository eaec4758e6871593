"""Splits a shell script into simple commands. Nothing is expanded or run.

`shlex` cannot serve: it does not say where a word ends in the script, and takes `$(a b)` for several words.
"""

import re
from typing import NamedTuple

_BLANK = re.compile(r"[ \t\r]+|\\\n|#[^\n]*")
_REDIRECTION = re.compile(r"&>>?|\d*(?:<<<|<<-?|>>|[<>]&|>\||[<>])")
_SEPARATOR = re.compile(r"&&|\|[|&]?|[;&()\n]")
_WORD_ENDS = ";&|()\n \t\r<>"
_CLOSERS = {"$(": ")", "${": "}", "(": ")", "{": "}", "`": "`", '"': '"', "'": "'"}
# Far deeper than a real script nests, and far from Python's recursion limit.
_MAX_DEPTH = 50


class ScriptError(ValueError):
    """The script is malformed."""


class Word(NamedTuple):
    text: str
    """Without its quotes. Expansions are as written."""
    end: int
    """The offset in the script just after it."""
    written: str


class Command(NamedTuple):
    words: list[Word]
    """Without redirections, comments and here-documents. There are none between two operators."""
    after: str
    """The operator that ends it, such as `&&`, `(` or a newline."""


def simple_commands(script: str) -> list[Command]:
    commands: list[Command] = []
    words: list[Word] = []
    delimiters: list[str] = []
    position, operator = 0, ""
    while position < len(script):
        if blank := _BLANK.match(script, position):
            position = blank.end()
        elif redirection := _REDIRECTION.match(script, position):
            position, operator = redirection.end(), redirection[0].lstrip("0123456789")
        elif separator := _SEPARATOR.match(script, position):
            if separator[0] == "\n":
                position = _skip_documents(script, position, delimiters)
                delimiters = []
            position, operator = position + len(separator[0]), ""
            commands.append(Command(words, separator[0]))
            words = []
        else:
            word = _word(script, position)
            if not operator:
                words.append(word)
            elif operator in ("<<", "<<-"):
                delimiters.append(word.text)
            position, operator = word.end, ""
    return [*commands, Command(words, "\n")]


def _skip_documents(script: str, position: int, delimiters: list[str]) -> int:
    for delimiter in delimiters:
        end = re.compile(rf"\n\t*{re.escape(delimiter)}$", re.M).search(script, position)
        position = end.end() if end else len(script)
    return position


def _word(script: str, position: int) -> Word:
    text, quoted, start = "", False, position
    while position < len(script) and (quoted or script[position] not in _WORD_ENDS):
        character, pair = script[position], script[position : position + 2]
        end = position + 1
        if character == '"':
            quoted = not quoted
        elif character == "\\":
            end += 1
            if pair != "\\\n":
                text += pair if quoted and pair[1:] not in '$`"\\' else pair[1:]
        elif character == "'" and not quoted:
            end = closed(script, position, "'")
            text += script[position + 1 : end - 1]
        elif pair in ("$(", "${") or character == "`":
            end = closed(script, position, pair if character == "$" else character)
            text += script[position:end]
        else:
            text += character
        position = end
    if quoted:
        raise ScriptError('a " is never closed')
    return Word(text, min(position, len(script)), script[start:position])


def closed(script: str, position: int, opener: str, depth: int = 0) -> int:
    """The offset just after whatever closes the opener at this position."""
    inner = {"'": (), "`": (), '"': ("$(", "${", "`")}.get(opener, ("$(", "${", "`", '"', "'", opener[-1]))
    position += len(opener)
    while position < len(script) and depth < _MAX_DEPTH:
        if script[position] == _CLOSERS[opener]:
            return position + 1
        if nested := next((each for each in inner if script.startswith(each, position)), None):
            position = closed(script, position, nested, depth + 1)
        else:
            position += 2 if script[position] == "\\" and opener != "'" else 1
    raise ScriptError(f"a {opener} is never closed")
