#!/usr/bin/env bash
# Makes DIRECTORY/root: a lab host's Debian with rpm, Ansible, SSH and qemu added, on which a release is tried.
# hack/release/tools.sh runs this as root, in private namespaces.
#
#   host-root.sh DIRECTORY HOST_ROOT_DIRECTORY
set -euo pipefail
root=$1/root
umask 022

cp -a "$2/root" "$2/packages" "$1"
cp /etc/resolv.conf /etc/hosts "$root/etc"
printf '#!/bin/sh\nexit 101\n' >"$root/usr/sbin/policy-rc.d"
chmod +x "$root/usr/sbin/policy-rc.d"
chroot "$root" env DEBIAN_FRONTEND=noninteractive LC_ALL=C sh -ec '
    apt-get -qq update
    apt-get -qq -o Dpkg::Options::=--force-unsafe-io install --no-install-recommends \
        ansible-core openssh-client openssh-server python3-apt qemu-user rpm sudo
    systemctl disable ssh
    rm -r /var/lib/apt/lists/* /var/cache/apt/* /usr/sbin/policy-rc.d' >"$1/apt.log" 2>&1 || {
    tail "$1/apt.log" >&2
    exit 1
}
cp "$2/root/etc/resolv.conf" "$root/etc"
