#!/usr/bin/env bash
# Makes FOLDER/root, a Debian with its own kernel, for a qemu guest. hack/vm/tools.sh runs this as root, in private
# namespaces. What differs from one guest to the next is added when it boots, by tests/lab/scripts/guest-disk.sh.
#
#   root.sh FOLDER new SUITE ARCHITECTURE
#   root.sh FOLDER from OTHER_FOLDER PACKAGE...      a copy of another root, with more packages
set -euo pipefail
out=$1
root=$out/root
umask 022

logged() {
    "$@" >>"$out/build.log" 2>&1 || {
        tail "$out/build.log" >&2
        exit 1
    }
}

install_packages() {
    cp /etc/resolv.conf /etc/hosts "$root/etc"
    printf '#!/bin/sh\nexit 101\n' | install /dev/stdin "$root/usr/sbin/policy-rc.d"
    mount -t proc proc "$root/proc"
    logged chroot "$root" apt-get update
    logged chroot "$root" env DEBIAN_FRONTEND=noninteractive LC_ALL=C \
        apt-get install --yes --no-install-recommends -o Dpkg::Options::=--force-unsafe-io "$@"
    umount "$root/proc"
    rm -r "$root"/var/lib/apt/lists/* "$root"/var/cache/apt/* "$root/usr/sbin/policy-rc.d"
}

case $2 in
new)
    logged debootstrap --variant=minbase --arch="$4" "$3" "$root"
    # Only what finds the disk, since the emulator takes its time over each module.
    mkdir -p "$root/etc/initramfs-tools/conf.d" "$root/usr/share/initramfs-tools/modules.d"
    printf 'MODULES=list\nRESUME=none\n' >"$root/etc/initramfs-tools/conf.d/guest"
    printf '%s\n' virtio_pci virtio_blk ext4 crc32c_generic >"$root/usr/share/initramfs-tools/modules.d/guest"
    install_packages "linux-image-$4" initramfs-tools zstd e2fsprogs systemd systemd-sysv udev dbus apparmor kmod procps \
        iproute2 iptables nftables conntrack libseccomp2 curl openssh-server
    ;;
from)
    cp -a --reflink=auto "$3/root" "$root"
    install_packages "${@:4}"
    ;;
esac
