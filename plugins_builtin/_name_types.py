"""Config types for Kubernetes names, so that a typo is reported at its field and not when a pod is refused."""

import re
from typing import Annotated

from pydantic import AfterValidator

_SUBDOMAIN = r"[a-z0-9]([-a-z0-9]*[a-z0-9])?(\.[a-z0-9]([-a-z0-9]*[a-z0-9])?)*"
_LABEL = r"[a-z0-9]([-a-z0-9]{0,61}[a-z0-9])?"
_WORD = r"[A-Za-z0-9]([-A-Za-z0-9_.]{0,61}[A-Za-z0-9])?"
_MAX_LENGTH = 253


def _matching(pattern: str, expected: str) -> AfterValidator:
    def check(value: str) -> str:
        if len(value) > _MAX_LENGTH or not re.fullmatch(pattern, value):
            raise ValueError(f"must be {expected}")
        return value

    return AfterValidator(check)


ObjectName = Annotated[str, _matching(_SUBDOMAIN, "an object's name: lower-case letters, digits, '-' and '.'")]
DnsLabel = Annotated[str, _matching(_LABEL, "a name of up to 63 lower-case letters, digits and inner '-'")]
QualifiedName = Annotated[str, _matching(f"({_SUBDOMAIN}/)?{_WORD}", "a key such as example.com/name")]
ExtendedResource = Annotated[str, _matching(f"{_SUBDOMAIN}/{_WORD}", "a resource with a domain, such as amd.com/gpu")]
LabelValue = Annotated[str, _matching(_WORD, "a label value: up to 63 letters, digits and inner '-', '_' and '.'")]
