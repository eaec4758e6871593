"""The order of a plan's writes. Those of one step may run at the same time."""

from enum import Enum, auto


class Step(Enum):
    # A pod is listed before it is deleted.
    ROSTER = auto()
    # Add serving labels, update routes, remove serving labels, delete pods: so no route leads to nothing.
    JOIN_TRAFFIC = auto()
    SERVING_COMPANIONS = auto()
    LEAVE_TRAFFIC = auto()
    # A gang goes before its pods, or its scheduler would wait for them.
    DELETE_GROUP_COMPANIONS = auto()
    DELETE_PODS = auto()
    UPDATE_PODS = auto()
    DELETE_OTHER_COMPANIONS = auto()
    # And it comes before them, or they would be scheduled without it. So do retained companions, which pods may use.
    GROUP_COMPANIONS = auto()
    CREATE_PODS = auto()
    ROLE_COMPANIONS = auto()
    RELABEL = auto()
    DELETE_REVISIONS = auto()
