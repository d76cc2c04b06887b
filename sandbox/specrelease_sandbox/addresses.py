"""Where things are, inside the namespace."""

from ipaddress import IPv4Network

PODS = IPv4Network("10.244.0.0/16")
NODE_ADDRESS = str(PODS[1])
API_PORT, ETCD_PORT, PROMETHEUS_PORT = 6443, 2379, 9090
