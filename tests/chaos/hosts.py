"""Nodes in network namespaces of their own, joined by a router that can be made to drop packets.

The router is the namespace that this process runs in, which it made for itself.
"""

import os
import subprocess
from contextlib import ExitStack, contextmanager

from broker.local_cluster import COMMAND, LocalNode, environment

USER = PASSWORD = "chaos"
DORMANT_AFTER_S = 5


def ip(line):
    subprocess.run(["ip", *line.split()], check=True)


class Host(LocalNode):
    def __init__(self, directory, number):
        super().__init__(directory, f"node{number}", 7670, 5672)
        self.namespace, self.ip = f"chaos-{os.getpid()}-{number}", f"10.77.{number}.2"
        self.address = f"{self.ip}:{self.port}"
        self.url = f"broker://{USER}:{PASSWORD}@{self.address}/"
        self.amqp_url = f"amqp://{USER}:{PASSWORD}@{self.ip}:{self.amqp_port}/?heartbeat=4"
        self.settings |= {"host": self.ip, "default_user": USER, "default_password": PASSWORD}
        self.settings |= {"cluster_secret": "chaos" * 4, "segment_bytes_max": 256 << 10}
        self.settings |= {"checkpoint_bytes": 1 << 20, "dormant_after_s": DORMANT_AFTER_S}

    def start(self):
        with self.log_path.open("ab") as log:
            self.process = subprocess.Popen(
                ["ip", "netns", "exec", self.namespace, *COMMAND, "start"],
                env=environment(**self.settings),
                stdout=log,
                stderr=log,
            )


@contextmanager
def hosts(directory, count):
    made = [Host(directory, number) for number in range(1, count + 1)]
    with open("/proc/sys/net/ipv4/ip_forward", "w") as forwarding:
        forwarding.write("1")
    with ExitStack() as stack:
        for host in made:
            inside, router = f"-netns {host.namespace}", host.ip.removesuffix("2") + "1"
            ip(f"netns add {host.namespace}")
            stack.callback(ip, f"netns delete {host.namespace}")
            ip(f"link add {host.name} type veth peer name eth0 netns {host.namespace}")
            stack.callback(ip, f"link delete {host.name}")
            stack.callback(host.kill)
            ip(f"address add {router}/24 dev {host.name}")
            ip(f"link set {host.name} up")
            ip(f"{inside} address add {host.ip}/24 dev eth0")
            ip(f"{inside} link set eth0 up")
            ip(f"{inside} link set lo up")
            ip(f"{inside} route add default via {router}")
            host.settings["peers"] = ",".join(each.address for each in made)
            host.start()
        for host in made:
            host.wait_ready(count)
        yield made


@contextmanager
def dropping(pairs):
    """Silently drop what each first host sends to the second."""
    rules = [f"from {source.ip} to {target.ip} blackhole" for source, target in pairs]
    for rule in rules:
        ip(f"rule add {rule}")
    yield
    for rule in rules:
        ip(f"rule delete {rule}")
