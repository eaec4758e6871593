"""Process 1 of the real node's namespaces. It sets them up, and relays connections into them.

It ends when its lifeline closes, and the kernel then ends every process and frees every mount in them.
It is run by its path and imports only the standard library, since its mounts hide parts of the file system.
"""

import asyncio
import ctypes
import json
import os
import signal
import socket
import struct
import subprocess
import sys
from contextlib import suppress
from functools import partial

READY = "the namespaces are ready"
NODE_IP = "10.244.0.1"
POD_RANGE = "10.244.0.0/24"
BRIDGE = "cni0"
# The address of the Service `kubernetes`. There is no kube-proxy, so it is relayed.
API_SERVICE_IP = "10.96.0.1"
# The kubelet, containerd's shims and the CNI plugins have paths under these that no setting moves.
PRIVATE_FOLDERS = ("/run", "/var/lib", "/var/log")

_SYS_MOUNT_SETATTR = 442
_AT_FDCWD, _AT_RECURSIVE, _MOUNT_ATTR_RDONLY = -100, 0x8000, 1


def _run(command: str) -> None:
    subprocess.run(command.split(), check=True)


def _set_read_only(path: str, read_only: bool, flags: int = 0) -> None:
    to_set, to_clear = (_MOUNT_ATTR_RDONLY, 0) if read_only else (0, _MOUNT_ATTR_RDONLY)
    attributes = struct.pack("4Q", to_set, to_clear, 0, 0)
    libc = ctypes.CDLL(None, use_errno=True)
    if libc.syscall(_SYS_MOUNT_SETATTR, _AT_FDCWD, path.encode(), flags, attributes, ctypes.c_size_t(len(attributes))):
        error = ctypes.get_errno()
        raise OSError(error, f"mount_setattr, which needs Linux 5.12 or later: {os.strerror(error)}", path)


def _seal_off_the_host() -> None:
    # Root in here may be root outside, and a kubelet sets kernel parameters and makes cgroups wherever it can.
    _run("mount --bind /proc/sys /proc/sys")
    _run("mount --bind /proc/sys/net /proc/sys/net")
    _set_read_only("/", True, _AT_RECURSIVE)
    # These two belong to our own namespaces.
    _set_read_only("/proc", False)
    _set_read_only("/proc/sys/net", False)
    for folder in PRIVATE_FOLDERS:
        _run(f"mount --no-mtab -t tmpfs -o mode=755 tmpfs {folder}")
    # For pods' mount propagation. `unshare` has cut the ties to the host's mounts already.
    _run("mount --no-mtab --make-rshared /")


def _set_up_network() -> None:
    _run("ip link set lo up")
    _run(f"ip address add {API_SERVICE_IP}/32 dev lo")
    # A bridge with no address of its own takes its lowest port's, which would change as pods come and go.
    _run(f"ip link add {BRIDGE} address 02:00:0a:f4:00:01 type bridge")
    _run(f"ip address add {NODE_IP}/24 dev {BRIDGE}")
    _run(f"ip link set {BRIDGE} up")


async def _pump(source: asyncio.StreamReader, sink: asyncio.StreamWriter) -> None:
    while data := await source.read(2**16):
        sink.write(data)
        await sink.drain()
    sink.write_eof()


async def _relay(port: int, near_reader: asyncio.StreamReader, near_writer: asyncio.StreamWriter) -> None:
    writers = [near_writer]
    # Either side's failure shows to the other as a closed connection.
    with suppress(OSError):
        far_reader, far_writer = await asyncio.open_connection("127.0.0.1", port)
        writers.append(far_writer)
        await asyncio.gather(_pump(near_reader, far_writer), _pump(far_reader, near_writer))
    for writer in writers:
        writer.close()


async def _serve(lifeline: int, api_port: int, listeners: list[tuple[int, int]]) -> None:
    # A socket stays in the network namespace that it was made in, so these accept on the host's loopback.
    servers = [
        await asyncio.start_server(partial(_relay, port), sock=socket.socket(fileno=descriptor))
        for descriptor, port in listeners
    ]
    servers.append(await asyncio.start_server(partial(_relay, api_port), API_SERVICE_IP, 443))
    print(READY, flush=True)
    asyncio.get_running_loop().add_reader(lifeline, os._exit, 0)
    await asyncio.gather(*(server.serve_forever() for server in servers))


def main() -> None:
    try:
        _seal_off_the_host()
        _set_up_network()
    except (OSError, subprocess.CalledProcessError) as error:
        sys.exit(str(error))
    # Orphans, such as containerd's shims, become our children. This has the kernel reap them.
    signal.signal(signal.SIGCHLD, signal.SIG_IGN)
    asyncio.run(_serve(**json.loads(sys.argv[1])))


if __name__ == "__main__":
    main()
