"""The `endpoint-picker` plugin: llm-d's endpoint picker, its InferencePool, and the routing sidecar."""

from plugins_builtin.endpoint_picker.plugin import EndpointPicker

__all__ = ["EndpointPicker"]
