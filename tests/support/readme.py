"""The README's plugin and its manifest, as they are printed there."""

import re

import yaml

from tests.support.programs import PROJECT


def block(language):
    (found,) = re.findall(rf"^```{language}\n(.*?)^```", (PROJECT / "README.md").read_text(), re.MULTILINE | re.DOTALL)
    return found


def plugins():
    return yaml.safe_load(block("yaml"))["spec"]["plugins"]
