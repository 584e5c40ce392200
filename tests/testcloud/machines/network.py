"""A private network with no way out: a router, the controller's "laptop", and the machines.

The router maps public addresses to private ones, and enforces the security groups.
"""

import contextlib
import ctypes
import ipaddress
import os
import secrets
import socket
import subprocess
from pathlib import Path

TEST_NETWORK = "198.18.0.0/15"  # reserved for tests by RFC 2544
PUBLIC_NETWORK, PRIVATE_NETWORK = "198.18.0.0/16", "198.19.0.0/16"
GATEWAY = "198.18.0.1"
COMMAND_TIMEOUT_S = 30
_CLONE_NEWNET = 0x40000000


def cgroup_mount():
    mounts = [line.split() for line in Path("/proc/self/mounts").read_text().splitlines()]
    return next((Path(fields[1]) for fields in mounts if fields[2] == "cgroup2"), None)


def _own_cgroup():
    lines = Path("/proc/self/cgroup").read_text().splitlines()
    return cgroup_mount() / next(line for line in lines if line.startswith("0::")).removeprefix("0::/")


def _join(namespace_file):
    if ctypes.CDLL(None, use_errno=True).setns(namespace_file.fileno(), _CLONE_NEWNET):
        raise OSError(ctypes.get_errno(), "could not enter a network namespace")


@contextlib.contextmanager
def within(namespace):
    """Put this thread, and the threads and processes that it starts, in a network namespace."""
    with open("/proc/thread-self/ns/net") as before, open(namespace) as target:
        _join(target)
        try:
            yield
        finally:
            _join(before)


class Network:
    def __init__(self):
        self.cgroup = _own_cgroup() / f"testcloud-{secrets.token_hex(4)}"
        keeper = [
            "sh",
            Path(__file__).with_name("keeper.sh"),
            self.cgroup,
            GATEWAY,
            TEST_NETWORK,
            str(os.getpid()),
        ]
        self._keeper = subprocess.Popen(
            ["unshare", "--net", "--mount", *keeper],
            stdin=subprocess.PIPE,
            stdout=subprocess.PIPE,
            start_new_session=True,
        )
        if self._keeper.stdout.readline() != b"ready\n":
            raise RuntimeError("could not make the test cloud's namespaces")
        self.run_folder = Path(f"/proc/{self._keeper.pid}/root/run")
        self.router = f"/proc/{self._keeper.pid}/ns/net"
        self.laptop = self.run_folder / "netns/laptop"
        self.on_router = ["nsenter", f"--target={self._keeper.pid}", "--net", "--mount"]
        self._laptop_address = self._rules = None

    def close(self):
        self._keeper.communicate(b"\n", timeout=COMMAND_TIMEOUT_S)

    def run(self, *command, stdin=None):
        command = [*self.on_router, *command]
        result = subprocess.run(
            command, input=stdin, capture_output=True, text=True, timeout=COMMAND_TIMEOUT_S
        )
        if result.returncode:
            raise RuntimeError(f"{command} failed: {result.stderr}")

    def listen(self, namespace, address, port):
        with within(namespace):
            return socket.create_server((address, port), backlog=256)

    def set_laptop_address(self, address):
        """Connections from the old address then hang, as they do when a laptop changes networks."""
        if address == self._laptop_address:
            return
        steps = ["address flush dev eth0", f"address add {address}/32 dev eth0"]
        steps.append(f"route replace default via {GATEWAY} dev eth0 onlink")
        self.run("ip", "route", "replace", f"{address}/32", "dev", "laptop")
        self.run("ip", "-n", "laptop", "-batch", "-", stdin="\n".join(steps))
        self._laptop_address = address

    def set_rules(self, rules):
        if rules != self._rules:
            self.run("nft", "-f", "-", stdin=rules)
            self._rules = rules


def _sources(rule, instances):
    if key := rule.source_group.get("GroupId"):
        return [i.private_ip for i in instances if key in i.groups]
    if cidr := rule.ip_range.get("CidrIp"):
        # Private addresses here lie outside their subnets' ranges, so a rule for a subnet is translated.
        network = ipaddress.ip_network(cidr, strict=False)
        return [str(network), *(i.private_ip for i in instances if i.subnet.cidr.subnet_of(network))]
    return []


def _traffic(rule):
    if rule.ip_protocol in ("tcp", "udp"):
        return f"{rule.ip_protocol} dport {rule.from_port}-{rule.to_port}"
    return "" if rule.ip_protocol == "-1" else f"ip protocol {rule.ip_protocol}"


def firewall(instances, groups, cut_ids, vpn):
    """The router's whole nftables rule set, given the live instances and the security groups by id."""
    mapping, drops, admissions = [], [], []
    dialled = [GATEWAY]
    for instance in instances:
        private = instance.private_ip
        if instance.public_ip:
            mapping.append(f"ip daddr {instance.public_ip} dnat to {private}")
            dialled.append(instance.public_ip)
        if vpn:
            dialled.append(private)
        if instance.id in cut_ids:
            drops += [f"iifname laptop ip daddr {private} drop", f"oifname laptop ip saddr {private} drop"]
        admissions += [
            f"ip saddr {source} ip daddr {private} {_traffic(rule)} accept"
            for key in instance.groups
            for rule in groups[key].ingress_rules
            for source in _sources(rule, instances)
        ]
        # No network joins two regions.
        far = (other for other in instances if other.region != instance.region)
        drops += [f"ip saddr {other.private_ip} ct original ip daddr {private} drop" for other in far]
    drops.append(f"iifname laptop ct original ip daddr != {{ {', '.join(dialled)} }} drop")
    lines = [
        "flush ruleset",
        "table ip cloud {",
        "chain addresses { type nat hook prerouting priority dstnat;",
        *mapping,
        "}",
        "chain groups { type filter hook forward priority filter; policy drop;",
        *drops,
        "ct state established,related accept",
        *admissions,
        "}",
        "}",
    ]
    return "\n".join(lines) + "\n"
