from pathlib import Path

import pytest

from kthena.testing import check_contract, render

EXAMPLE = Path(__file__).with_name("example.yaml")


def order(rendered, nodes):
    """The groups in the order that a scale-down takes them, with group i on the node named by the i-th letter."""
    costs = rendered.deletion_costs({f"qwen-{index}-server-0-0": node for index, node in enumerate(nodes)})
    return sorted(range(len(nodes)), key=lambda index: (costs[f"qwen-{index}"], -index))


def neighbour(node, gpus=8, phase="Running", **metadata):
    container = {"name": "main", "resources": {"limits": {"nvidia.com/gpu": gpus}}}
    return {
        "apiVersion": "v1",
        "kind": "Pod",
        "metadata": {"name": "neighbour", "namespace": "default", **metadata},
        "spec": {"nodeName": node, "containers": [container]},
        "status": {"phase": phase},
    }


def test_a_group_that_has_a_node_to_itself_goes_first():
    assert order(check_contract(EXAMPLE), "abaa")[0] == 1


def test_neighbours_go_together():
    assert order(render(EXAMPLE), "abab") == [2, 0, 3, 1]


@pytest.mark.parametrize(
    ("pod", "counts"),
    [
        (neighbour("a"), True),
        (neighbour("a", gpus=0), False),
        (neighbour("a", phase="Succeeded"), False),
        (neighbour("a", deletionTimestamp="2026-01-01T00:00:00Z"), False),
        (neighbour("a", namespace="training"), True),
        (neighbour("a", namespace="unlisted"), False),
    ],
)
def test_a_node_that_others_keep_busy_goes_last(pod, counts):
    rendered = render(EXAMPLE, objects=[pod], settings={"free-nodes-first": {"settings": {"namespaces": ["training"]}}})

    assert order(rendered, "abcd") == ([1, 2, 3, 0] if counts else [0, 1, 2, 3])
