import pytest

from kthena.testing import check_contract
from plugins_builtin.pod_deletion_cost import PodDeletionCost
from tests.support.specs import role, serving, template

COST = "controller.kubernetes.io/pod-deletion-cost"


@pytest.mark.parametrize(
    ("text", "cost"),
    [
        *[("7", 7), ("+7", 7), ("-7", -7), ("007", 7), ("0" * 5000 + "7", 7)],
        *[(str(2**63 - 1), 2**63 - 1), (str(-(2**63)), -(2**63)), (str(2**63), 0), ("9" * 5000, 0)],
        *[(text, 0) for text in ("", "-", " 7", "7\n", "1_0", "1.5", "1e3", "0x10", "\N{ARABIC-INDIC DIGIT SEVEN}")],
    ],
    ids=lambda value: repr(value)[:24],
)
def test_a_value_is_a_64_bit_decimal_integer_or_counts_as_0(text, cost):
    assert PodDeletionCost().deletion_cost([{"metadata": {"annotations": {COST: text}}}]) == cost


def test_by_default_a_group_costs_the_sum_of_all_its_pods():
    def costing(text):
        return template() | {"metadata": {"annotations": {COST: text}}}

    manifest = serving(role("a", workers=2, pod=costing("10")), role("b", pod=costing("-4")), role("c"))

    assert check_contract(manifest).deletion_costs() == {"llm-0": 26}
