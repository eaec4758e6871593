"""What is known of each vendor's resources."""

import re

NVIDIA_DOMAIN = "nvidia.com/"
TPU = "google.com/tpu"
VOLCANO_VGPU = "volcano.sh/vgpu-number"

_PRODUCT_LABELS = {
    "nvidia.com": "nvidia.com/gpu.product",
    "amd.com": "amd.com/gpu.product-name",
    "huawei.com": "accelerator",
    "google.com": "cloud.google.com/gke-tpu-accelerator",
}
_SLICE = re.compile(r"nvidia\.com/(mig-.+|gpu\.shared)")
_ACCELERATOR = re.compile(
    rf"{_SLICE.pattern}|nvidia\.com/gpu|amd\.com/(gpu|\w+_nps\d)|huawei\.com/[Aa]scend-?\d+[A-Z]?\d?|habana\.ai/gaudi"
    rf"|{re.escape(TPU)}|{re.escape(VOLCANO_VGPU)}"
)


def product_label(resource: str) -> str | None:
    return _PRODUCT_LABELS.get(resource.partition("/")[0])


def is_accelerator(resource: str) -> bool:
    return bool(_ACCELERATOR.fullmatch(resource))


def is_slice(resource: str) -> bool:
    """Part of a GPU. Two of them are not two GPUs that an engine could spread a model over."""
    return bool(_SLICE.fullmatch(resource))
