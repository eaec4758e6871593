"""Kthena's plugin API. These names, `kthena.hookspecs` and `kthena.testing` are public; the rest is not."""

from kthena.api.models import ModelServing, PluginEntry, PluginScope, PodTemplate, Role
from kthena.api.names import MODEL_SERVING, Label
from kthena.api.problems import Problem
from kthena.k8s.kinds import Kind
from kthena.k8s.merge import overlay
from kthena.k8s.objects import find_condition
from kthena.k8s.percentages import percentages
from kthena.k8s.quantity import format_quantity, parse_quantity
from kthena.plugins.base import ConfigModel, Grant, InvalidSpecError, Live, Plugin, Quantity, hookimpl
from kthena.plugins.cluster import Cluster, KindUnavailableError
from kthena.plugins.contexts import Context, GroupContext, GroupState, PodContext, RoleContext, ServingContext
from kthena.plugins.kinds import CONFIG_MAP, DEPLOYMENT, NODE, POD, SERVICE, SERVICE_ACCOUNT
from kthena.plugins.lifetimes import retain
from kthena.plugins.nodes import NodeFailure
from kthena.plugins.pod_edits import container, containers, effective_requests, mount_volume, set_env
from kthena.plugins.results import Condition, Event, Gang, Pod
from kthena.plugins.roles import Pace, RoleState, Start
from kthena.plugins.routing import Drain, Picker, Route
from kthena.plugins.stamps import stamp
from kthena.plugins.steering import Check, Rollout, Step
from kthena.plugins.translation import SourceStatus, Translation
from kthena.plugins.yaml_text import load_yaml

__all__ = [
    "CONFIG_MAP",
    "DEPLOYMENT",
    "MODEL_SERVING",
    "NODE",
    "POD",
    "SERVICE",
    "SERVICE_ACCOUNT",
    "Check",
    "Cluster",
    "Condition",
    "ConfigModel",
    "Context",
    "Drain",
    "Event",
    "Gang",
    "Grant",
    "GroupContext",
    "GroupState",
    "InvalidSpecError",
    "Kind",
    "KindUnavailableError",
    "Label",
    "Live",
    "ModelServing",
    "NodeFailure",
    "Pace",
    "Picker",
    "Plugin",
    "PluginEntry",
    "PluginScope",
    "Pod",
    "PodContext",
    "PodTemplate",
    "Problem",
    "Quantity",
    "Role",
    "RoleContext",
    "RoleState",
    "Rollout",
    "Route",
    "ServingContext",
    "SourceStatus",
    "Start",
    "Step",
    "Translation",
    "container",
    "containers",
    "effective_requests",
    "find_condition",
    "format_quantity",
    "hookimpl",
    "load_yaml",
    "mount_volume",
    "overlay",
    "parse_quantity",
    "percentages",
    "retain",
    "set_env",
    "stamp",
]
