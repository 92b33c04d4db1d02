"""The address that other hosts reach this one by, and the store that ranks meet at."""

import ipaddress
import os
import socket
from contextlib import suppress
from datetime import timedelta
from pathlib import Path

import psutil
import torch.distributed as dist

from fiar.distributed.deadline import call_with_deadline, poll
from fiar.distributed.launchers import LOOPBACK, Address
from fiar.distributed.store import RanksMissing
from fiar.errors import SetupError


def host_store(address: Address, timeout_s: float) -> dist.TCPStore:
    """Serves a store. Port 0 takes a free one, and with LOOPBACK is closed to other hosts."""
    try:
        listener = None
        if address.host == LOOPBACK and address.port == 0:
            listener = socket.create_server(address)
        return dist.TCPStore(
            address.host,
            listener.getsockname()[1] if listener else address.port,
            is_master=True,
            timeout=timedelta(seconds=timeout_s),
            wait_for_workers=False,  # the first all-gather can say who is missing, and this cannot
            multi_tenant=bool(address.port),
            master_listen_fd=listener.detach() if listener else None,
        )
    except (OSError, dist.DistError) as error:
        cause = str(error).partition("\n")[0]
        raise SetupError(
            f"rank 0 cannot serve the rendezvous store at {address}: {cause}",
            remedy="Set MASTER_ADDR to its host, and MASTER_PORT to a free port",
        ) from error


def reach_store(address: Address, timeout_s: float) -> dist.TCPStore:
    # TCPStore would wait too, but past its timeout, and deaf to Ctrl-C.
    cause = ""
    for _ in poll(timeout_s, longest_pause_s=0.25):
        try:
            socket.create_connection(address, min(timeout_s, 10)).close()
            return call_with_deadline(
                lambda: dist.TCPStore(*address, timeout=timedelta(seconds=timeout_s)), timeout_s + 2
            )
        except (OSError, UnicodeError, dist.DistError) as error:
            cause = str(error).partition("\n")[0] or "it does not answer"
    raise RanksMissing(
        f"rank 0 did not open the rendezvous store at {address} within {timeout_s:g} s ({cause})",
        [0],
        remedy="Check that it has started, and that this host can reach that address",
    )


def own_address() -> str:
    """The address that gloo will listen on, so that the store is within reach if gloo is."""
    choose_gloo_interface()
    if name := os.environ.get("GLOO_SOCKET_IFNAME", "").partition(",")[0]:
        return _interfaces().get(name) or socket.gethostname()  # it may have only IPv6
    return _address_of_host_name() or LOOPBACK


def choose_gloo_interface() -> None:
    """For jobs on several hosts. Left alone, gloo listens where the host's name resolves to, and
    on many hosts that is a loopback address."""
    if os.environ.get("GLOO_SOCKET_IFNAME") or _address_of_host_name():
        return
    outward = [name for name, address in _interfaces().items() if not _is_loopback(address)]
    if len(outward) > 1:
        if (default := _default_route_interface()) not in outward:
            raise SetupError(
                f"the name {socket.gethostname()!r} resolves to no address that other hosts can "
                "reach",
                remedy=f"Set GLOO_SOCKET_IFNAME to one of {', '.join(outward)}",
            )
        outward = [str(default)]
    if outward:
        os.environ["GLOO_SOCKET_IFNAME"] = outward[0]  # for groups made later too


def _address_of_host_name() -> str | None:
    with suppress(OSError, UnicodeError):
        address = str(socket.getaddrinfo(socket.gethostname(), None)[0][4][0])
        return None if _is_loopback(address) else address
    return None


def _is_loopback(address: str) -> bool:
    return ipaddress.ip_address(address).is_loopback


def _interfaces() -> dict[str, str]:
    """The IPv4 address of each interface that has one."""
    return {
        name: address.address
        for name, addresses in psutil.net_if_addrs().items()
        for address in reversed(addresses)  # so that the first one stays
        if address.family == socket.AF_INET
    }


def _default_route_interface() -> str | None:
    with suppress(OSError):
        routes = [line.split() for line in Path("/proc/net/route").read_text().splitlines()]
        return next((route[0] for route in routes if route[1] == route[7] == "00000000"), None)
    return None
