"""Writes kthena/api/pod_fields.json: the name and type of every field of a pod spec.

Run it after upgrading the `kubernetes` package. Importing that package takes too long for an offline command.
"""

import json
import re
from pathlib import Path

from kubernetes.client import models

TARGET = Path(__file__).parents[1] / "kthena" / "api" / "pod_fields.json"


# The client gives these no type of their own.
QUANTITIES = {"limits", "requests", "overhead", "sizeLimit", "divisor"}


def field_type(key: str, declared: str) -> str:
    if key in QUANTITIES:
        return re.sub(r"str(?=]|$)", "Quantity", declared)
    return "IntOrString" if (key, declared) == ("port", "object") else declared


def generate() -> str:
    structs = {}
    pending = ["V1PodSpec"]
    while pending:
        name = pending.pop()
        if name in structs:
            continue
        model = getattr(models, name)
        keys = model.attribute_map
        fields = {keys[field]: field_type(keys[field], declared) for field, declared in model.openapi_types.items()}
        required = [keys[field] for field, info in model.model_fields.items() if info.is_required()]
        structs[name] = {"fields": fields, "required": required}
        pending += re.findall(r"\w*V1\w+", " ".join(fields.values()))
    rows = (f"{json.dumps(name)}: {json.dumps(struct)}" for name, struct in sorted(structs.items()))
    return "{\n" + ",\n".join(rows) + "\n}\n"


if __name__ == "__main__":
    TARGET.write_text(generate())
