#!/bin/sh
# Boots one machine. It runs in the cloud's network namespace and in a mount namespace of its own.
set -eu
name=$1 layers=$2 cgroups=$3 cgroup=$4 address=$5 gateway=$6
shift 6
disk=/run/disks/$name

mkdir -p "$cgroup"
echo $$ >"$cgroup/cgroup.procs"
# Where the host also has version 1 hierarchies, the machine sees only the one in which it is confined.
mount --bind "$cgroups" /sys/fs/cgroup

link=m$$
ip netns add "$link"
ip link add "$link" up type veth peer name eth0 netns "$link"
ip route replace "$address/32" dev "$link"
ip -n "$link" -batch - <<END
link set lo up
link set eth0 up
address add $address/32 dev eth0
route add default via $gateway dev eth0 onlink
END

mount -t overlay -o "lowerdir=$layers,upperdir=$disk/upper,workdir=$disk/work" overlay "$disk/root"
# The capability and the system calls are for container engines within the machine.
exec systemd-nspawn --boot --quiet --register=no --keep-unit --console=read-only --link-journal=no \
    --resolv-conf=off --timezone=off --machine="$name" --directory="$disk/root" \
    --capability=CAP_NET_ADMIN --system-call-filter="add_key keyctl bpf" \
    --network-namespace-path="/run/netns/$link" "$@"
