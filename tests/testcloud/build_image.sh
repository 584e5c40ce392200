#!/bin/sh
# Builds, in one folder: `plain`, a root file system; `apt`, a repository of what it may install; and `gpu`,
# a layer over `plain`. It runs in a mount namespace of its own, so an interrupted build leaves nothing mounted.
set -eu
target=$1 mirror=${2:-}
installed=systemd,systemd-sysv,dbus,libpam-systemd,cloud-init,openssh-server,openssh-client,sudo
installed=$installed,python3,ca-certificates,curl,git,iproute2,procps,rsync,tmux
offered="docker.io hello nfs-common podman polkitd python3-pip python3-venv uidmap"
on_gpu_image="docker.io python3-pip"

mkdir -p "$target/apt/partial" "$target/gpu" "$target/work" "$target/mount"
cd "$target"
# shellcheck disable=SC2086
mmdebstrap --variant=minbase --include="$installed" --dpkgopt=force-unsafe-io \
    --aptopt='Acquire::Check-Valid-Until false' --aptopt='Acquire::Check-Date false' \
    --customize-hook="APT_CONFIG=\$MMDEBSTRAP_APT_CONFIG apt-get -qq -o Dir::Cache::Archives='$target/apt' \
        install --download-only $offered" \
    bookworm plain $mirror
(cd apt && apt-ftparchive packages . >Packages)

mount -t overlay -o lowerdir=plain,upperdir=gpu,workdir=work overlay mount
mount --bind apt mount/mnt
mount -t proc proc mount/proc
mount -t tmpfs tmpfs mount/var/lib/apt/lists
printf '#!/bin/sh\nexit 101\n' >mount/usr/sbin/policy-rc.d
chmod +x mount/usr/sbin/policy-rc.d
echo 'deb [trusted=yes] file:/mnt ./' >mount/etc/apt/sources.list
rm -f mount/etc/apt/sources.list.d/*
chroot mount sh -ec "apt-get -qq update
    DEBIAN_FRONTEND=noninteractive apt-get -qq install --no-install-recommends $on_gpu_image"
rm mount/usr/sbin/policy-rc.d
umount --recursive mount
rm -r mount work
