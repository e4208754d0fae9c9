#!/usr/bin/env bash
# Runs a command where arm64 programs run too. qemu-user-static leaves it to systemd to tell the kernel how, and a
# machine may run no systemd. Runs as root, in a mount namespace of its own.
#
#   with-arm64.sh COMMAND...
set -euo pipefail
formats=/proc/sys/fs/binfmt_misc

mountpoint --quiet "$formats" || mount -t binfmt_misc binfmt_misc "$formats"
[[ -e $formats/qemu-aarch64 ]] || cat /usr/lib/binfmt.d/qemu-aarch64.conf >"$formats/register"
exec "$@"
