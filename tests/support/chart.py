"""The Helm chart, rendered by real helm."""

import json

import yaml

from kthena.sandbox.binaries import fetch
from tests.support.programs import PROJECT, run

CHART = PROJECT / "charts" / "kthena-modelserving"


def helm(*arguments, **options):
    return run(fetch("helm", ("kubernetes-helm",)) / "helm", *arguments, **options)


def charted(**values):
    """An install in the namespace `serving`, by kind."""
    text = helm("template", "any", CHART, "-n", "serving", "-f", "-", input=json.dumps(values))
    return {each["kind"]: each for each in yaml.load_all(text, yaml.CSafeLoader) if each}
