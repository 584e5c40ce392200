# Prepares a Tidemill node. cloud-init runs this early on every boot, as root, and it installs itself for
# its later stages. The settings in capitals are put above it at launch.
set -u
export PATH=/usr/local/sbin:/usr/local/bin:/usr/sbin:/usr/bin:/sbin:/bin
self=/usr/local/sbin/tidemill-node
shared=/run/tidemill # with the agent
private=/run/tidemill-node
record=/var/lib/tidemill-node # outlives a stop
scratch=/mnt/tidemill-scratch
umask 022

fail() {
    printf '%s\n' "$*" | tee -a "$private/errors" >&2
}

machine_tag() {
    cat /sys/class/dmi/id/board_asset_tag 2>/dev/null
}

# These units may have come with an image that was made from a node. Its other machines are not ours to end.
is_ours() {
    [ "$(machine_tag)" = "$(cat "$self.machine")" ]
}

service() { # name, stage, lines for [Unit], time limit
    cat >"/etc/systemd/system/tidemill-$1.service" <<EOF
[Unit]
Description=Tidemill node: $1
DefaultDependencies=no
Conflicts=shutdown.target
Before=shutdown.target
StartLimitIntervalSec=0
$3
[Service]
Type=oneshot
ExecStart=$self $2
TimeoutStartSec=$4
StandardError=journal+console
SyslogLevel=notice
LogLevelMax=notice
EOF
}

# A new machine's own updates would hold the package manager's locks, and replace libraries under a job.
prepare_apt() {
    [ -d /etc/apt/apt.conf.d ] || return 0
    printf 'APT::Periodic::Enable "0";\nDPkg::Lock::Timeout "600";\n' >/etc/apt/apt.conf.d/99tidemill
    for name in apt apt-get; do
        [ -e "/usr/local/sbin/$name" ] && continue
        cat >"/usr/local/sbin/$name" <<'EOF'
#!/bin/sh
# From Tidemill: "update" has no option to wait for its lock, and a new machine's lists are out of date.
lists=/var/lib/apt/lists apt=/usr/bin/${0##*/} updated=/run/tidemill-apt-updated
case "$(id -u) $* " in
0*" update "*) touch "$updated" ;;
0*" install "*)
    flock -o -w 600 "$updated.lock" sh -c '[ -e "$1" ] || "$0" -qq update' "${0%/*}/apt-get" "$updated" </dev/null >&2
    exec "$apt" "$@"
    ;;
*) exec "$apt" "$@" ;;
esac
timeout 600 python3 -ISc "import fcntl; fcntl.lockf(open('$lists/lock', 'a'), fcntl.LOCK_EX)" 2>/dev/null
exec flock -o -w 600 "$lists" "$apt" "$@"
EOF
        chmod 755 "/usr/local/sbin/$name"
    done
}

# PEP 668 protects a system that has to last, which a rented machine's need not.
prepare_pip() {
    mkdir -p /etc/xdg/pip
    [ -e /etc/xdg/pip/pip.conf ] || printf '[global]\nbreak-system-packages = true\n' >/etc/xdg/pip/pip.conf
}

install_self() {
    mkdir -p "${self%/*}" /etc/systemd/system/sysinit.target.wants /etc/systemd/logind.conf.d
    if ! cmp -s "$0" "$self" || ! is_ours; then
        machine_tag >"$self.machine"
        rm -rf "$record"
        cp "$0" "$self.new" && chmod 700 "$self.new" && mv "$self.new" "$self"
        service arm arm "After=local-fs.target" 60
        service lease check_lease "" 60
        service user admit_user "After=cloud-init.service cloud-init-network.service
Before=ssh.service sshd.service" 60
        service storage mount_storage "After=network-online.target cloud-config.service dlami-nvme.service
Before=cloud-final.service" 900
        service status write_status "After=cloud-final.service tidemill-storage.service tidemill-user.service" 60
        cat >/etc/systemd/system/tidemill-lease.timer <<EOF
[Unit]
Description=Powers this node off when its lease has run out
DefaultDependencies=no
[Timer]
OnActiveSec=$CHECK_EVERY_S
OnUnitActiveSec=$CHECK_EVERY_S
AccuracySec=1
EOF
        # So that the lease holds on later boots, even if cloud-init does not run.
        ln -sf ../tidemill-arm.service /etc/systemd/system/sysinit.target.wants/
        # A logout must end no job, nor remove its shared memory.
        printf '[Login]\nKillUserProcesses=no\nRemoveIPC=no\n' >/etc/systemd/logind.conf.d/zz-tidemill.conf
        prepare_apt
        prepare_pip
        sync "$self" "$self.machine" /etc/systemd/system/tidemill-*
        systemctl daemon-reload
    fi
    arm
}

arm() {
    is_ours || return 0
    mkdir -p "$shared"
    mkdir -m 700 "$private" 2>/dev/null || return 0 # once a boot
    printf %s "$PROOF" >"$shared/proof"
    echo $(($(date +%s) + FIRST_LEASE_S)) | tee "$private/lease" >"$shared/lease"
    mkdir -p "$record"
    cat "$record/power-offs" "$record/alive" 2>/dev/null | tail -n 8 >"$shared/power-offs"
    cp "$shared/power-offs" "$record/power-offs"
    systemctl start --no-block tidemill-lease.timer || fail "The lease timer did not start."
    systemctl start --no-block tidemill-user tidemill-storage tidemill-status
}

check_lease() {
    # EC2 gives no time for a power-off from inside. The write is in place, so it works on a full disk too.
    date +%s 1<>"$record/alive"
    # A missing or garbled file leaves the last good time in force.
    until=$(timeout 5 head -c 32 "$shared/lease" 2>/dev/null)
    case $until in
    '' | *[!0-9]* | ???????????*) until=$(cat "$private/lease") ;;
    *) echo "$until" >"$private/lease" ;;
    esac
    [ "$(date +%s)" -lt "${until:-0}" ] && return
    echo "Tidemill: the lease has run out; powering off." >&2
    poweroff || systemctl poweroff --force
}

admit_user() {
    home=$(getent passwd "$SSH_USER" | cut -d: -f6)
    [ -n "$home" ] || return 0 # user_data may still make it
    group=$(id -g "$SSH_USER")
    install -d -o "$SSH_USER" -g "$group" -m 755 /var/lib/tidemill
    chown -h "$SSH_USER:$group" "$shared" "$shared/lease"
    [ -d "$home/.ssh" ] || install -d -o "$SSH_USER" -g "$group" -m 700 "$home/.ssh"
    keys=$home/.ssh/authorized_keys
    [ -f "$keys" ] || install -o "$SSH_USER" -g "$group" -m 600 /dev/null "$keys"
    grep -q "^$PUBLIC_KEY" "$keys" || printf '\n%s tidemill\n' "$PUBLIC_KEY" >>"$keys"
}

store_devices() {
    lsblk -dpno NAME,MODEL | awk '/Instance.Storage/ { print $1 }' | sort
    for letter in $STORE_LETTERS; do
        [ -b "/dev/xvd$letter" ] && echo "/dev/xvd$letter"
    done
}

mount_scratch() {
    mountpoint -q "$scratch" && return
    if mountpoint -q /opt/dlami/nvme; then # the Deep Learning images have joined the disks already
        mkdir -p "$scratch" /opt/dlami/nvme/tidemill && mount --bind /opt/dlami/nvme/tidemill "$scratch"
        return
    fi
    # shellcheck disable=SC2046
    set -- $(store_devices)
    for device; do umount "$device" 2>/dev/null; done # cloud-init may have put the first on /mnt
    mkdir -p "$scratch"
    if [ $# = 0 ]; then
        echo "Tidemill: found no instance store, so scratch is on the root disk." | systemd-cat -p warning
        return
    fi
    device=$1
    if [ $# -gt 1 ]; then
        sectors=$(($(blockdev --getsz "$1") / 1024 * 1024 * $#))
        dmsetup create tidemill-scratch --table "0 $sectors striped $# 1024 $(printf '%s 0 ' "$@")" || return
        device=/dev/mapper/tidemill-scratch
    fi
    # It keeps its files over a reboot, and is blank after a stop.
    if [ "$(blkid -p -s LABEL -o value "$device")" != tidemill ]; then
        mkfs.ext4 -qF -L tidemill -m 0 -E nodiscard "$device" || return
    fi
    mount -o noatime "$device" "$scratch"
}

install_nfs_client() {
    command -v mount.nfs4 >/dev/null && return
    if command -v apt-get >/dev/null; then
        apt-get -qq update
        DEBIAN_FRONTEND=noninteractive apt-get -qq -o DPkg::Lock::Timeout=120 install nfs-common
    else
        dnf -qy install nfs-utils
    fi
}

mount_efs() {
    mountpoint -q /efs && return
    mkdir -p /efs && install_nfs_client || return
    # A new mount target takes about 90 s to answer.
    options=nfsvers=4.1,rsize=1048576,wsize=1048576,hard,timeo=600,retrans=2,noresvport
    deadline=$(($(date +%s) + EFS_PATIENCE_S))
    until timeout 30 mount -t nfs4 -o "$options" "$EFS_ADDRESS:/" /efs; do
        [ "$(date +%s)" -lt $deadline ] || return 1
        sleep 3
    done
    # At first only root can write. One that is in use keeps its permissions.
    [ -n "$(ls -A /efs)" ] || chmod 1777 /efs
}

mount_storage() {
    if [ -n "$HAS_STORE" ] && ! output=$(mount_scratch 2>&1); then
        fail "The instance store could not be mounted: $output"
    fi
    if [ -n "$EFS_ID" ] && ! output=$(mount_efs 2>&1); then
        fail "$EFS_ID could not be mounted at /efs. Its mount targets must admit TCP 2049 from one of" \
            "the pool's security_groups. $(echo "$output" | tail -n 5)"
    fi
    touch "$private/storage-tried"
}

write_status() {
    admit_user
    if ! id "$SSH_USER" >/dev/null 2>&1; then
        fail "This image has no user $SSH_USER. Set the pool's ssh_user."
    elif [ -d "$scratch" ]; then
        chown "$SSH_USER:" "$scratch"
    fi
    command -v python3 >/dev/null || fail "This image has no python3. Install it in user_data, or change image."
    [ -e "$private/storage-tried" ] || fail "Mounting the node's storage took too long."
    if [ -n "$HAS_USER_DATA" ] &&
        grep -qE 'scripts.user|package.update|write.files|bootcmd' /run/cloud-init/result.json; then
        fail "The pool's user_data failed. Its last output:
$(tail -n 25 /var/log/cloud-init-output.log)"
    fi
    cat "$private/errors" >"$private/status" 2>/dev/null || echo ok >"$private/status"
    mv "$private/status" "$shared/boot-status"
}

"${1:-install_self}"
