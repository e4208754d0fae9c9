#!/bin/bash
# Runs `kubeadm reset`, and keeps it from emptying some of the directories that it would.
#
#   kubeadm-reset.sh SCRATCH [DIRECTORY...] -- [KUBEADM'S FLAGS...]
#
# In a mount namespace of its own, each DIRECTORY is covered by one with a symbolic link to each of its entries. So
# kubeadm can read all that it needs, and deletes only the links. SCRATCH is an empty directory.
set -euo pipefail

# It talks to nothing but the cluster, so it needs no proxy.
unset {HTTP,HTTPS}_PROXY {http,https}_proxy
if ! command -v kubeadm >/dev/null; then
    [[ -e /etc/kubernetes/kubelet.conf ]] || exit 0
    echo "this host is a node, but kubeadm is not on the agent's PATH ($PATH); install it there"
    exit 127
fi

if [[ $1 != --in-namespace && $2 != -- ]]; then
    exec unshare --mount --propagation slave "$BASH" "$0" --in-namespace "$@"
fi
[[ $1 != --in-namespace ]] || shift
scratch=$1
shift
while [[ $1 != -- ]]; do
    real=$scratch/$#
    mkdir -p "$real"
    mount --bind "$1" "$real"
    mount -t tmpfs -o mode=700 links "$1"
    find "$real" -mindepth 1 -maxdepth 1 -exec ln -s -t "$1" {} +
    shift
done
shift
exec kubeadm reset --force "$@"
