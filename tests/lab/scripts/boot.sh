#!/bin/bash
# Becomes a host's first process: assembles its root and starts systemd in it, or idles if SYSTEMD is empty.
# Runs in the host's new namespaces, with BASE (the shared root), DISK (its own directory), NAME and ADDRESS set.
#
#   boot.sh [SOURCE:TARGET:ro|rw...]      what else to mount into the host
set -euo pipefail
root=$DISK/root
umask 022

# Shows TEXT in a file of the machine's kernel, and keeps writes to it from the kernel.
cover() {
    echo "$2" >"$root/dev/.${1##*/}"
    mount --bind "$root/dev/.${1##*/}" "$root/proc/sys/$1"
}

mount_cgroups() {
    local controllers directory controller
    if [[ -f /sys/fs/cgroup/cgroup.controllers ]]; then
        mount -t cgroup2 cgroup2 "$root/sys/fs/cgroup"
        return
    fi
    mount -t tmpfs -o mode=755 tmpfs "$root/sys/fs/cgroup"
    while IFS=: read -r _ controllers _; do
        directory=${controllers#name=}
        directory=${directory:-unified}
        [[ -d /sys/fs/cgroup/$directory ]] || continue
        mkdir "$root/sys/fs/cgroup/$directory"
        case $controllers in
        "") mount -t cgroup2 cgroup2 "$root/sys/fs/cgroup/$directory" ;;
        name=*) mount -t cgroup -o "none,$controllers" cgroup "$root/sys/fs/cgroup/$directory" ;;
        *) mount -t cgroup -o "$controllers" cgroup "$root/sys/fs/cgroup/$directory" ;;
        esac
        [[ $directory == *,* ]] || continue
        for controller in ${directory//,/ }; do ln -s "$directory" "$root/sys/fs/cgroup/$controller"; done
    done </proc/self/cgroup
}

# kubeadm's preflight reads it, and most distributions build their kernels without /proc/config.gz.
add_kernel_config() {
    local config
    for config in "/lib/modules/$(uname -r)/config" "/boot/config-$(uname -r)"; do
        [[ ! -e $config ]] || install -D -m 644 "$config" "$root/boot/config-$(uname -r)"
    done
}

# On btrfs the kubelet knows its file system only by the device that it was mounted from. Nobody may open this node.
add_btrfs_device() {
    local device major minor
    device=$(findmnt --noheadings --first-only --nofsroot --types btrfs --output SOURCE --target "$DISK") || return 0
    read -r major minor < <(stat --dereference --format '0x%t 0x%T' "$device")
    mkdir -p "$root${device%/*}"
    mknod -m 0 "$root$device" b "$major" "$minor"
}

# What the operator of this site puts on each host.
add_site_settings() {
    mkdir -p "$root/etc/systemd/system/sysinit.target.wants"
    # The disk is the machine's, and how full that is should not evict the lab's pods.
    echo 'KUBELET_EXTRA_ARGS=--eviction-hard=nodefs.available<200Mi --image-gc-high-threshold=100' \
        >"$root/etc/default/kubelet"
    # systemd-sysctl is masked, because most settings are the machine's. These are the host's own.
    printf '%s\n' '[Unit]' DefaultDependencies=no Before=sysinit.target '[Service]' Type=oneshot \
        "ExecStart=/lib/systemd/systemd-sysctl$(printf ' --prefix=/net/%s' ipv4/ip_forward ipv6/conf bridge) --prefix=/fs/inotify" \
        >"$root/etc/systemd/system/network-sysctl.service"
    ln -s ../network-sysctl.service "$root/etc/systemd/system/sysinit.target.wants"
}

mkdir -p "$DISK"/{root,upper,work}
mount -t overlay overlay -o "lowerdir=$BASE,upperdir=$DISK/upper,workdir=$DISK/work" "$root"
if [[ ! -s $root/etc/machine-id ]]; then
    tr -d - </proc/sys/kernel/random/uuid >"$root/etc/machine-id"
    echo "$NAME" >"$root/etc/hostname"
    printf '127.0.0.1 localhost\n%s %s\n' "$ADDRESS" "$NAME" >"$root/etc/hosts"
    ln -s /opt/lab/byoh-hostagent "$root/usr/local/bin"
    [[ -z $SYSTEMD ]] || add_site_settings
    [[ -z $SYSTEMD ]] || add_kernel_config
fi
echo "$NAME" >/proc/sys/kernel/hostname

mount -t tmpfs -o mode=755 tmpfs "$root/run"
mount -t tmpfs -o mode=755 tmpfs "$root/dev"
for device in null:1:3 zero:1:5 full:1:7 random:1:8 urandom:1:9 tty:5:0; do
    IFS=: read -r file major minor <<<"$device"
    mknod -m 666 "$root/dev/$file" c "$major" "$minor"
done
ln -s /proc/self/fd pts/ptmx "$root/dev"
for stream in stdin:0 stdout:1 stderr:2; do ln -s "fd/${stream#*:}" "$root/dev/${stream%:*}"; done

# Of the kernel's settings, only those of the host's own network can be written.
mount -t proc proc "$root/proc"
mount --bind "$root/proc/sys" "$root/proc/sys"
mount --bind "$root/proc/sys/net" "$root/proc/sys/net"
mount -o remount,bind,ro "$root/proc/sys"
mount -t sysfs -o ro sysfs "$root/sys"
cover kernel/random/boot_id "$(</proc/sys/kernel/random/uuid)"

if [[ $SYSTEMD ]]; then
    # containerd cannot stack its overlays on the root's overlay.
    [[ -d $DISK/var ]] || cp -a "$BASE/var" "$DISK/var"
    mount --bind "$DISK/var" "$root/var"
    add_btrfs_device
    mount_cgroups
    mkdir "$root/dev/pts" "$root/dev/shm"
    mount -t devpts -o newinstance,ptmxmode=0666 devpts "$root/dev/pts"
    mount -t tmpfs tmpfs "$root/dev/shm"
    # The machine's swap is not the host's.
    echo 'Filename Type Size Used Priority' >"$root/dev/.swaps"
    mount --bind "$root/dev/.swaps" "$root/proc/swaps"
    # A new network namespace starts with the machine's value.
    echo 0 >"$root/proc/sys/net/ipv4/ip_forward"
    # The kubelet exits unless it can open the kernel's log and set the first six. The installer raises the others.
    ln -s null "$root/dev/kmsg"
    for setting in vm/overcommit_memory=0 vm/panic_on_oom=0 kernel/panic=0 kernel/panic_on_oops=0 \
        kernel/keys/root_maxkeys=1000000 kernel/keys/root_maxbytes=25000000 \
        fs/inotify/max_user_instances=128 fs/inotify/max_user_watches=8192; do
        cover "${setting%=*}" "${setting#*=}"
    done
else
    # Preflight looks for them. They are the machine's own, from the top, so they are only there to be read.
    mount_cgroups
    for hierarchy in "$root"/sys/fs/cgroup{/*/,/}; do
        if [[ ! -L ${hierarchy%/} ]] && mountpoint -q "$hierarchy"; then mount -o remount,bind,ro "$hierarchy"; fi
    done
fi

for bind; do
    IFS=: read -r source target mode <<<"$bind"
    if [[ -d $source ]]; then mkdir -p "$root$target"; else install -D /dev/null "$root$target"; fi
    mount --bind -o "$mode" "$source" "$root$target"
done

cd "$root"
pivot_root . mnt
cd /
hash -r
umount -l /mnt
mount --make-rshared /
if [[ $SYSTEMD ]]; then
    exec setpriv --bounding-set "$DROPPED_CAPABILITIES" env -i container=lab /lib/systemd/systemd
fi
mkdir -p /run/systemd/system /run/systemd/private
# While bash waits it also reaps orphans, as a first process must. The stand-in for `reboot` sends SIGHUP.
exec env -i /bin/bash -c 'trap "exit 129" HUP; while :; do /bin/sleep infinity & wait $!; done'
