"""The pod network: a bridge, and for each pod a namespace on a veth pair. It has no route out."""

import os
from concurrent.futures import ThreadPoolExecutor
from dataclasses import dataclass
from itertools import cycle

from pyroute2 import IPRoute

from specrelease_sandbox import linux
from specrelease_sandbox.addresses import NODE_ADDRESS, PODS

NODE_NAME = "sandbox"


@dataclass(frozen=True)
class Attachment:
    number: int
    namespace_fd: int

    @property
    def address(self) -> str:
        return str(PODS[self.number])

    @property
    def link(self) -> str:
        return f"pod{self.number}"


class Network:
    """Its methods block, and may be called from any thread that runs no event loop."""

    def __init__(self) -> None:
        # In rotation, so that nothing addressed to a pod that has gone reaches a new one.
        self._numbers = cycle(range(2, PODS.num_addresses - 1))
        self._in_use: set[int] = set()
        with IPRoute() as links:
            # Left alone, a bridge changes its MAC address as ports come and go.
            links.link("add", ifname="pods", kind="bridge", address="02:00:00:00:00:01")
            self._bridge = _bring_up(links, "pods", NODE_ADDRESS)

    def attach(self) -> Attachment:
        number = next(number for number in self._numbers if number not in self._in_use)
        # Namespaces belong to threads, so a thread that is then thrown away enters the pod's.
        with ThreadPoolExecutor(1) as inside, IPRoute() as links:
            pod = Attachment(number, inside.submit(_new_namespace).result())
            peer = {"ifname": "eth0", "net_ns_fd": pod.namespace_fd}
            links.link("add", ifname=pod.link, kind="veth", peer=peer)
            links.link("set", index=_index(links, pod.link), master=self._bridge, state="up")
            inside.submit(_configure, pod.address).result()
        self._in_use.add(number)
        return pod

    def detach(self, pod: Attachment) -> None:
        with IPRoute() as links:
            links.link("del", index=_index(links, pod.link))
        os.close(pod.namespace_fd)
        self._in_use.discard(pod.number)


def drop_packets(pod: Attachment, port: int, one_way: bool, dropping: bool) -> None:
    """Begin or cease to drop what leaves one of a pod's ports and, unless one way, what comes."""

    def rule(**match: object) -> None:
        with IPRoute() as links:
            links.rule("add" if dropping else "del", action="blackhole", priority=port, **match)

    ports = f"{port}:{port}"
    with ThreadPoolExecutor(1) as inside:
        inside.submit(linux.enter, pod.namespace_fd).result()
        inside.submit(rule, sport_range=ports).result()
    if not one_way:
        rule(dst=pod.address, dst_len=32, dport_range=ports)


def _new_namespace() -> int:
    linux.unshare(linux.LinuxNamespace.NET)
    return os.open("/proc/thread-self/ns/net", os.O_RDONLY)


def _configure(address: str) -> None:
    with IPRoute() as links:
        _bring_up(links, "eth0", address)


def _bring_up(links: IPRoute, name: str, address: str) -> int:
    index = _index(links, name)
    links.addr("add", index=index, address=address, prefixlen=PODS.prefixlen)
    for link in (_index(links, "lo"), index):
        links.link("set", index=link, state="up")
    return index


def _index(links: IPRoute, name: str) -> int:
    return int(links.link_lookup(ifname=name)[0])
