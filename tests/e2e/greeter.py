"""A plugin whose ready hook talks to its pod."""

import socket

from kthena import Plugin, hookimpl


class Greeter(Plugin):
    @hookimpl
    def on_pod_ready(self, pod):
        with socket.create_connection((pod["status"]["podIP"], 7000), timeout=5) as connection:
            connection.sendall(f"hello {pod['metadata']['name']}\n".encode())
            assert connection.recv(16) == b"ok\n"
