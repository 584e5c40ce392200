#!/bin/sh
# Starts one light host, as process 1 of its own mount, process and name spaces. It ends with its stdin.
set -eu
image=$1 folder=$2 name=$3
root=$folder/mount/root

mount -t tmpfs tmpfs "$folder/mount"
mkdir "$root" "$folder/mount/upper" "$folder/mount/work"
mount -t overlay -o "lowerdir=$image,upperdir=$folder/mount/upper,workdir=$folder/mount/work" overlay "$root"
cp -R "$folder/files/." "$root"
mount --bind "$folder/home" "$root/home"
mount --rbind /dev "$root/dev"
mount -t tmpfs tmpfs "$root/dev/shm"
mount -t proc proc "$root/proc"
mount -t sysfs -o ro sysfs "$root/sys"
shift 3
for shared in "$@"; do
    mkdir -p "$root$shared"
    mount --bind -o ro "$shared" "$root$shared"
done
mkdir "$root/run/sshd" 2>/dev/null || true
hostname "$name"
# sshd goes into the background before it listens.
exec chroot "$root" /bin/sh -ec '. /etc/at-boot; /usr/sbin/sshd -E /var/log/sshd.log
for _ in $(seq 1000); do grep -q listening /var/log/sshd.log && break; sleep 0.01; done
echo up; cat >/dev/null; :'
