"""Writes kthena/api/pod_fields.json: the name and type of every field of a pod spec.

Run it after upgrading the `kubernetes` package. Importing that package takes too long for an offline command.
"""

import json
import re
from pathlib import Path

from kubernetes.client import models

TARGET = Path(__file__).parents[1] / "kthena" / "api" / "pod_fields.json"


def table() -> dict[str, dict[str, str]]:
    types: dict[str, dict[str, str]] = {}
    pending = ["V1PodSpec"]
    while pending:
        name = pending.pop()
        if name in types:
            continue
        model = getattr(models, name)
        types[name] = {model.attribute_map[field]: kind for field, kind in model.openapi_types.items()}
        pending += re.findall(r"\w*V1\w+", " ".join(types[name].values()))
    return dict(sorted(types.items()))


if __name__ == "__main__":
    rows = (f"{json.dumps(name)}: {json.dumps(fields)}" for name, fields in table().items())
    TARGET.write_text("{\n" + ",\n".join(rows) + "\n}\n")
