#!/bin/bash
# Runs etcdutl: the host's own, or else the one in an image.
#
#   unpack.sh IMAGE MOUNT_POINT ARGUMENT...      IMAGE starts with = if the user has named it
set -euo pipefail
image=${1#=} root=$2

if [[ $1 != =* ]] && command -v etcdutl >/dev/null; then
    exec etcdutl "${@:3}"
fi

images() {
    ctr --namespace k8s.io images "$@"
}

if [[ -z $(images list --quiet "name==\"$image\"") ]]; then
    images pull --hosts-dir /etc/containerd/certs.d "$image" >/dev/null
fi
mkdir -p "$root"
# An earlier run may have been cut short.
images unmount --rm "$root" &>/dev/null || true
images mount "$image" "$root" >/dev/null
trap 'images unmount --rm "$root" >/dev/null' EXIT
if [[ ! -x $root/usr/local/bin/etcdutl ]]; then
    echo "$image has no /usr/local/bin/etcdutl. Give --etcdutl-image, with the same minor version of etcd" >&2
    exit 1
fi
"$root/usr/local/bin/etcdutl" "${@:3}"
