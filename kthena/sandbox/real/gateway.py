"""Traefik, as the real sandbox's Gateway API implementation."""

from pathlib import Path

from kthena.k8s.kinds import Kind
from kthena.k8s.objects import find_condition
from kthena.sandbox.api import Api
from kthena.sandbox.processes import Process
from kthena.sandbox.real.node import Node

CLASS_NAME = "traefik"
PORT = 80
_GROUP = "gateway.networking.k8s.io"
_CLASS = Kind(f"{_GROUP}/v1", "GatewayClass", "gatewayclasses", namespaced=False)
# Traefik routes nothing until it has listed each of these.
KINDS = (
    _CLASS,
    Kind(f"{_GROUP}/v1", "Gateway", "gateways"),
    Kind(f"{_GROUP}/v1", "HTTPRoute", "httproutes"),
    Kind(f"{_GROUP}/v1", "GRPCRoute", "grpcroutes"),
    Kind(f"{_GROUP}/v1", "TLSRoute", "tlsroutes"),
    Kind(f"{_GROUP}/v1", "BackendTLSPolicy", "backendtlspolicies"),
    Kind(f"{_GROUP}/v1beta1", "ReferenceGrant", "referencegrants"),
)


def start(node: Node, api: Api, kubeconfig: Path) -> Process:
    named = {"apiVersion": _CLASS.api_version, "kind": _CLASS.kind, "metadata": {"name": CLASS_NAME}}
    api.create(named | {"spec": {"controllerName": "traefik.io/gateway-controller"}})
    return node.start(
        "traefik",
        "--providers.kubernetesgateway=true",
        f"--entrypoints.web.address=127.0.0.1:{PORT}",
        # llama.cpp closes its connection after a streamed answer without saying so. A request that reuses it fails.
        "--serverstransport.maxidleconnsperhost=-1",
        "--global.checknewversion=false",
        "--global.sendanonymoususage=false",
        env={"KUBECONFIG": str(kubeconfig)},
    )


def is_up(api: Api) -> bool:
    return (find_condition(api.get(_CLASS, CLASS_NAME) or {}, "Accepted") or {}).get("status") == "True"
