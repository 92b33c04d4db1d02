"""Two hosts on this machine: network namespaces with their own names and shared memory."""

import secrets
import subprocess
from contextlib import ExitStack, contextmanager
from dataclasses import dataclass
from pathlib import Path

import pytest

from tests.distributed.jobs import environment

ADDRESSES = {"node-a": "10.203.0.1", "node-b": "10.203.0.2"}

# Takes a host and a shell command, as ssh does.
_ENTER = """#!/bin/sh
while [ "${{1#-}}" != "$1" ]; do shift; done
host=$1
shift
exec ip netns exec "{prefix}-$host" unshare --uts --ipc --mount sh -ec "
echo $host > /proc/sys/kernel/hostname
mount -t tmpfs tmpfs /dev/shm
mount --bind '{folder}/hosts-$host' /etc/hosts
$*"
"""


@dataclass(frozen=True)
class Hosts:
    prefix: str
    enter: Path

    def cut_link(self):
        """Packets vanish with no reset, as they do when a cable is pulled."""
        _ip("-n", f"{self.prefix}-node-b", "link", "set", "wire", "down")


def _ip(*words):
    subprocess.run(["ip", *words], check=True, capture_output=True, text=True, env=environment())


@contextmanager
def two_hosts(folder):
    prefix = f"fiar-{secrets.token_hex(4)}"
    first, second = (f"{prefix}-{host}" for host in ADDRESSES)
    with ExitStack() as stack:
        try:
            for namespace in first, second:
                _ip("netns", "add", namespace)
                stack.callback(_ip, "netns", "delete", namespace)
            pair = ("type", "veth", "peer", "name", "wire", "netns", second)
            _ip("-n", first, "link", "add", "wire", *pair)
        except subprocess.CalledProcessError as error:
            pytest.skip(f"no right to make network namespaces: {error.stderr.strip()}")
        for host, address in ADDRESSES.items():
            _ip("-n", f"{prefix}-{host}", "address", "add", f"{address}/24", "dev", "wire")
            for link in "lo", "wire":
                _ip("-n", f"{prefix}-{host}", "link", "set", link, "up")
            # A host's own name resolves to loopback, as Debian and Ubuntu set it up.
            names = {"localhost": "127.0.0.1", **ADDRESSES, host: "127.0.1.1"}
            lines = [f"{number} {name}\n" for name, number in names.items()]
            (folder / f"hosts-{host}").write_text("".join(lines))
        enter = folder / "enter"
        enter.write_text(_ENTER.format(prefix=prefix, folder=folder))
        enter.chmod(0o755)
        yield Hosts(prefix, enter)
