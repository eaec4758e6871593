"""What Istio needs to reach a picker. It speaks plain text unless told otherwise, and the picker serves TLS."""

from kthena import Kind
from plugins_builtin.routing.objects import Object, manifest

DESTINATION_RULE = Kind("networking.istio.io/v1", "DestinationRule", "destinationrules")


def destination_rule(name: str, labels: dict[str, str], service: str, port: int) -> Object:
    # The picker signs its own certificate. Its other ports serve plain text.
    settings = {"port": {"number": port}, "tls": {"mode": "SIMPLE", "insecureSkipVerify": True}}
    # Istio completes a short host with the rule's namespace and the cluster's domain, which we do not know.
    spec = {"host": service, "trafficPolicy": {"portLevelSettings": [settings]}}
    return manifest(DESTINATION_RULE, name, labels, spec=spec)
