#!/usr/bin/env bash
# Gets what `make vm-test` needs beyond the lab's tools: qemu, and the guests' roots.
#
#   hack/vm/tools.sh
set -euo pipefail
cd "$(dirname "$0")/../.."

# shellcheck source=hack/provide.sh
source hack/provide.sh

get_root() {
    as_root unshare --mount --uts --pid --fork --mount-proc hack/vm/root.sh "$@"
}

# new_root NAME SUITE
new_root() {
    provide "guest-$1" "$(<hack/vm/root.sh)" get_root new "$2" amd64
}

# derived_root NAME BASE PACKAGE...
derived_root() {
    provide "guest-$1" "" get_root from "$(realpath ".tools/guest-$2")" "${@:3}"
}

[[ $(architecture) == amd64 ]] || die "the guests run this machine's programs on an emulated amd64; use an amd64 machine"
need debootstrap:debootstrap qemu-system-x86_64:qemu-system-x86 sfdisk:fdisk mke2fs:e2fsprogs ssh:openssh-client
mkdir -p "$cache" .tools
new_root debian-12 bookworm
derived_root docker debian-12 docker.io ufw busybox-static
new_root debian-13 trixie
derived_root zram debian-13 systemd-zram-generator
derived_root workstation debian-13 sudo make libpam-systemd btrfs-progs patchelf
