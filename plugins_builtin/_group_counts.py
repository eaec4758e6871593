"""A config type for a number of groups, which may be written as a percentage."""

import re
from typing import Annotated

from pydantic import BeforeValidator


def _count_or_percent(value: object) -> object:
    if (type(value) is int and value >= 0) or (isinstance(value, str) and re.fullmatch("(100|[0-9]{1,2})%", value)):
        return value
    raise ValueError("must be a number of groups from 0, or a percentage such as 25%")


GroupCount = Annotated[int | str, BeforeValidator(_count_or_percent)]


def groups_in(count: int | str, total: int) -> int:
    """A percentage rounds down."""
    return count if isinstance(count, int) else total * int(count.removesuffix("%")) // 100
