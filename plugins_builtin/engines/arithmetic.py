"""The part of `$((...))` on which all shells agree: whole numbers, variables, `+ - * / %` and brackets."""

import ast
import re
from collections.abc import Callable

from plugins_builtin.engines.unknown import Holds, first_unknown, unknown, unknowns

# Far longer than a real size, and short enough to bound the parser's depth and the numbers' length.
_MAX_LENGTH = 200
_SIMPLE = re.compile(r"(?!.*(\+\+|--))[-+*/%()\w ]+", re.ASCII)
_NUMBER = re.compile(r"\s*([-+]?)(?:0[xX]([0-9a-fA-F]{1,16})|(0[0-7]{0,21})|([1-9][0-9]{0,18}))\s*")
# Shells wrap around at 64 bits.
_LIMIT = 2**63


def evaluate(expression: str, value_of: Callable[[str], str]) -> str:
    """The result, or a stand-in. `$NAME` must have been expanded already."""
    expression = " ".join(expression.split())
    if stand_in := first_unknown(expression):
        return _some_number(stand_in)
    try:
        if len(expression) > _MAX_LENGTH or not _SIMPLE.fullmatch(expression):
            raise ValueError
        values = {name: value_of(name) for name in re.findall(r"\b[A-Za-z_]\w*", expression)}
        if stand_in := first_unknown("".join(values.values())):
            return _some_number(stand_in)
        numeric = re.sub(r"\w+", lambda word: f"({_number(values.get(word[0], word[0]) or '0')})", expression)
        return str(_value(ast.parse(numeric, mode="eval").body))
    except (ValueError, SyntaxError, ZeroDivisionError):
        return unknown(f"$(({expression})) is not simple arithmetic on whole numbers", Holds.HARMLESS)


def _some_number(stand_in: str) -> str:
    return unknown(unknowns(stand_in)[0].reason, Holds.HARMLESS)


def _number(text: str) -> int:
    match = _NUMBER.fullmatch(text)
    if not match:
        raise ValueError
    sign, hexadecimal, octal, decimal = match.groups()
    return int(sign + (hexadecimal or octal or decimal), 16 if hexadecimal else 8 if octal else 10)


def _value(node: ast.expr) -> int:
    match node:
        case ast.Constant(int(result)):
            pass
        case ast.UnaryOp(sign, operand):
            result = -_value(operand) if isinstance(sign, ast.USub) else _value(operand)
        case ast.BinOp(left, operator, right):
            result = _apply(operator, _value(left), _value(right))
        case _:
            raise ValueError
    if abs(result) >= _LIMIT:
        raise ValueError
    return result


def _apply(operator: ast.operator, left: int, right: int) -> int:
    match operator:
        case ast.Add():
            return left + right
        case ast.Sub():
            return left - right
        case ast.Mult():
            return left * right
        case ast.Div() | ast.Mod():
            # A shell rounds towards zero, and Python down.
            quotient = abs(left) // abs(right) * (-1 if left * right < 0 else 1)
            return quotient if isinstance(operator, ast.Div) else left - quotient * right
    raise ValueError
