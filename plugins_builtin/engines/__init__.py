"""Reads vLLM's and SGLang's command lines, for `gpu-shaping` and `engine-rendezvous`."""
