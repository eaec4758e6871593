"""The Helm chart, rendered by real helm."""

import json

import yaml

from kthena.sandbox.binaries import fetch
from tests.support.programs import PROJECT, run

CHART = PROJECT / "charts" / "kthena-modelserving"


def helm_binary():
    return fetch("helm-4", ("kubernetes-helm 4.*",)) / "helm"


def helm(*arguments, **options):
    return run(helm_binary(), *arguments, **options)


def charted(**values):
    """An install in the namespace `serving`, by kind."""
    text = helm("template", "any", CHART, "-n", "serving", "-f", "-", input=json.dumps(values))
    return {each["kind"]: each for each in yaml.load_all(text, yaml.CSafeLoader) if each}
