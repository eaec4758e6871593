"""Whole percentages that sum to 100, as a route's weights must."""

from collections.abc import Mapping
from typing import TypeVar

_K = TypeVar("_K")


def percentages(counts: Mapping[_K, int]) -> dict[_K, int]:
    """Each count's share, rounded down, with the leftover points going to the largest remainders, earlier ones first.

    A count of 0 is left out, and any other gets at least 1.
    """
    total = sum(counts.values())
    shares = {key: 100 * count // total for key, count in counts.items() if count}
    for key in sorted(shares, key=lambda key: -(100 * counts[key] % total))[: 100 - sum(shares.values())]:
        shares[key] += 1
    for key in [key for key, share in shares.items() if not share]:
        shares[max(shares, key=shares.__getitem__)] -= 1
        shares[key] += 1
    return shares
