#!/usr/bin/env bash
# Lays the lab's own programs out in FOLDER as the projects publish theirs, which is how `byohctl mirror` stores them.
# FOLDER/pins.json names the versions.
#
#   [TOOLS=.tools] hack/mirror.sh FOLDER ARCHITECTURE CONTAINERD_TOOL KUBERNETES_VERSION...
set -euo pipefail
out=$1
arch=$2
containerd_tool=$3
shift 3
tools=${TOOLS:-$PWD/.tools}
umask 022

enter() {
    mkdir -p "$out/$1"
    cd "$out/$1"
}

pack() {
    tar -C "$2" -chf - "$3" | gzip -1 >"$1"
}

digest() {
    sha256sum "$1" | cut -d ' ' -f 1
}

containerd=$(<"$tools/$containerd_tool/version")
runc=$(<"$tools/runc/version")
cni=$(<"$tools/cni-plugins/version")

for version; do
    enter "dl.k8s.io/release/v$version/bin/linux/$arch"
    for name in kubeadm kubelet kubectl; do
        ln -L "$tools/kubernetes-$version/$name" . 2>/dev/null || cp "$tools/kubernetes-$version/$name" .
        printf %s "$(digest $name)" >$name.sha256
    done

    crictl=v${version%.*}.0
    enter "github.com/kubernetes-sigs/cri-tools/releases/download/$crictl"
    pack "crictl-$crictl-linux-$arch.tar.gz" "$tools/crictl-$version" crictl
    digest "crictl-$crictl-linux-$arch.tar.gz" >"crictl-$crictl-linux-$arch.tar.gz.sha256"
done

enter "github.com/containerd/containerd/releases/download/v$containerd"
archive=containerd-static-$containerd-linux-$arch.tar.gz
pack "$archive" "$tools/$containerd_tool" bin
sha256sum "$archive" >"$archive.sha256sum"

enter "github.com/opencontainers/runc/releases/download/v$runc"
cp "$tools/runc/bin/runc" "runc.$arch"
sha256sum "runc.$arch" >runc.sha256sum

enter "github.com/containernetworking/plugins/releases/download/v$cni"
archive=cni-plugins-linux-$arch-v$cni.tgz
pack "$archive" "$tools/cni-plugins/bin" .
sha256sum "$archive" >"$archive.sha256"

cat >"$out/pins.json" <<JSON
[
  {"component": "containerd", "version": "$containerd"},
  {"component": "runc", "version": "$runc"},
  {"component": "cni-plugins", "version": "$cni"}
]
JSON
