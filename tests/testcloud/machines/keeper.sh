#!/bin/sh
# Holds one cloud's network and mount namespaces, and clears up when its standard input ends. That also
# happens when the test process dies. All files live in this private /run, so they vanish with it.
set -eu
cgroup=$1 gateway=$2 test_network=$3 owner=$4

mount -t tmpfs -o mode=755 tmpfs /run
mkdir "$cgroup"

clear_up() {
    set +e
    for pid in $(ip netns pids laptop); do
        [ "$pid" = "$owner" ] || kill -KILL "$pid"
    done
    echo 1 >"$cgroup/cgroup.kill"
    for _ in $(seq 200); do
        find "$cgroup" -depth -type d -exec rmdir {} + && break
        sleep 0.05
    done
} 2>/dev/null
trap clear_up EXIT
trap exit HUP INT TERM PIPE

echo 1 >/proc/sys/net/ipv4/ip_forward
ip link set lo up
ip address add "$gateway/32" dev lo
ip route add blackhole "$test_network"
ip netns add laptop
ip link add laptop up type veth peer name eth0 netns laptop
ip -n laptop link set lo up
ip -n laptop link set eth0 up

echo ready
read -r _ || true
