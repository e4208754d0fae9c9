#!/usr/bin/env bash
# Gets the tools that the tests and the demo need, once, into a cache outside the checkout, and links each from .tools/.
#
#   hack/tools.sh [kustomize] [helm] [prometheus] [lab] [old-core]      all these by default
#   hack/tools.sh [oldest] [newest] [debian-13]                         for the long tests
set -euo pipefail
cd "$(dirname "$0")/.."

# shellcheck source=hack/provide.sh
source hack/provide.sh
# shellcheck source=hack/go-tools.sh
source hack/go-tools.sh

kubernetes_versions=(1.34.3 1.33.4)
# The closest to 1.26 that conda-forge has.
oldest_kubernetes_version=1.25.3
kustomize_version=5.8.1
helm_version=4.2.0
prometheus_version=2.42.0

has_kubernetes_version() {
    local program=$1 version=$2 question=(--version)
    case ${program##*/} in
    kubeadm) question=(version -o short) ;;
    kubectl) question=(version --client) ;;
    esac
    [[ -x $program ]] && grep -q "v$version\$" <<<"$("$program" "${question[@]}" 2>/dev/null)"
}

get_kubernetes() {
    local out=$1 version=$2 name candidate url
    for name in kube-apiserver kube-controller-manager kube-scheduler kube-proxy kubelet kubeadm kubectl; do
        for candidate in "${KUBEBUILDER_ASSETS:-}/$name" "$(command -v $name || true)"; do
            if has_kubernetes_version "$candidate" "$version"; then
                keep "$candidate" "$out/$name"
                continue 2
            fi
        done
        if from_conda "kubernetes-$version" kubernetes-{server,node,client}="$version"; then
            keep "$cache/conda/kubernetes-$version/bin/$name" "$out"
        else
            url=https://dl.k8s.io/release/v$version/bin/linux/$(architecture)/$name
            download "$url" "$out/$name" "$(curl -fsSL "$url.sha256")"
            chmod +x "$out/$name"
        fi
    done
}

get_kustomize() {
    local out=$1 version=$2 release archive
    if [[ $(kustomize version 2>/dev/null) == v5.* ]]; then
        keep "$(command -v kustomize)" "$out"
    elif from_conda kustomize 'kustomize=5'; then
        keep "$cache/conda/kustomize/bin/kustomize" "$out"
    else
        release=https://github.com/kubernetes-sigs/kustomize/releases/download/kustomize%2Fv$version
        archive=kustomize_v${version}_$(uname -s | tr '[:upper:]' '[:lower:]')_$(architecture).tar.gz
        download "$release/$archive" "$out/$archive" \
            "$(curl -fsSL "$release/checksums.txt" | awk -v file="$archive" '$2 == file { print $1 }')"
        tar -C "$out" -xzf "$out/$archive"
        rm "$out/$archive"
    fi
}

get_helm() {
    local out=$1 version=$2 platform url
    if [[ $(helm version --short 2>/dev/null) == "v${version%%.*}".* ]]; then
        keep "$(command -v helm)" "$out"
    elif from_conda helm "kubernetes-helm=$version"; then
        keep "$cache/conda/helm/bin/helm" "$out"
    else
        platform=$(uname -s | tr '[:upper:]' '[:lower:]')-$(architecture)
        url=https://get.helm.sh/helm-v$version-$platform.tar.gz
        download "$url" "$out/helm.tar.gz" "$(curl -fsSL "$url.sha256sum" | cut -d' ' -f1)"
        tar -C "$out" --strip-components=1 -xzf "$out/helm.tar.gz" "$platform/helm"
        rm "$out/helm.tar.gz"
    fi
}

# conda-forge's package has no promtool. Debian's is unpacked, since installing it would start a service.
get_prometheus() {
    local out=$1 version=$2 apt packages=(prometheus) package release name
    if command -v prometheus >/dev/null && command -v promtool >/dev/null; then
        keep "$(command -v prometheus)" "$out"
        keep "$(command -v promtool)" "$out"
    elif command -v apt-get >/dev/null; then
        mkdir -p "$out"/apt/{lists/partial,cache}
        apt=(-o "Dir::State::Lists=$out/apt/lists" -o "Dir::Cache=$out/apt/cache" -o "APT::Sandbox::User=$(id -un)")
        apt-get -qq "${apt[@]}" update
        [[ -z $(apt-cache "${apt[@]}" show promtool 2>/dev/null) ]] || packages+=(promtool)
        (cd "$out/apt" && apt-get -qq "${apt[@]}" download "${packages[@]}")
        for package in "$out"/apt/*.deb; do
            dpkg-deb --extract "$package" "$out/apt/root"
        done
        mv "$out"/apt/root/usr/bin/{prometheus,promtool} "$out"
        rm -r "$out/apt"
    else
        release=https://github.com/prometheus/prometheus/releases/download/v$version
        name=prometheus-$version.linux-$(architecture)
        download "$release/$name.tar.gz" "$out/prometheus.tar.gz" \
            "$(curl -fsSL "$release/sha256sums.txt" | awk -v file="$name.tar.gz" '$2 == file { print $1 }')"
        tar -C "$out" --strip-components=1 -xzf "$out/prometheus.tar.gz" "$name/prometheus" "$name/promtool"
        rm "$out/prometheus.tar.gz"
    fi
}

get_host_root() {
    need debootstrap:debootstrap
    as_root unshare --mount --uts --pid --fork --mount-proc hack/host-root.sh "$@"
}

get_images() {
    hack/images.sh "$@"
}

get_mirror() {
    hack/mirror.sh "$1" "$(architecture)" "${@:2}"
}

# What the images and the mirror are made of: the directories of these tools, whose names change with their content.
made_of() {
    (cd .tools && realpath "$@")
}

# provide_images NAME KUBERNETES_VERSION...
provide_images() {
    provide "$1" "$(cat hack/images.sh hack/images/* && made_of host-root {,old-}etcd{,utl} coredns)" get_images "${@:2}"
}

# provide_mirror NAME CONTAINERD KUBERNETES_VERSION...
provide_mirror() {
    local version parts=("$2" runc cni-plugins)
    for version in "${@:3}"; do
        provide "crictl-$version" "$(<hack/tools/crictl/go.mod)" get_crictl "$version"
        parts+=("crictl-$version")
    done
    provide "$1" "$(cat hack/mirror.sh && made_of "${parts[@]}")" get_mirror "${@:2}"
}

(($#)) || set -- helm prometheus lab old-core
[[ $* =~ ^((kustomize|helm) ?)+$ || $(uname -s) == Linux ]] ||
    die "the lab needs Linux; run this in a Linux virtual machine"
[[ " $* " != *" lab "* ]] || hack/check-machine.sh
mkdir -p "$cache" .tools
provide kustomize "" get_kustomize $kustomize_version
for group; do
    case $group in
    kustomize) ;;
    helm) provide helm "" get_helm $helm_version ;;
    prometheus) provide prometheus "" get_prometheus $prometheus_version ;;
    lab)
        need curl:curl debootstrap:debootstrap ip:iproute2 readelf:binutils xz:xz-utils gcc:gcc pkg-config:pkg-config \
            /usr/include/seccomp.h:libseccomp-dev
        has_hosts_glibc || need patchelf:patchelf
        provide host-root "$(<hack/host-root.sh)" get_host_root bookworm
        for version in "${kubernetes_versions[@]}"; do
            provide "kubernetes-$version" "" get_kubernetes "$version"
        done
        provide etcd "$(pins hack/tools)" get_etcd hack/tools
        provide old-etcd "$(<hack/tools/old-etcd/go.mod)" get_etcd hack/tools/old-etcd
        provide_module etcdutl get_etcdutl
        provide old-etcdutl "$(<hack/tools/old-etcd/go.mod)" get_etcdutl hack/tools/old-etcd
        provide cluster-api "$(pins hack/tools)" get_cluster_api hack/tools /core
        provide_module containerd get_containerd
        provide_module runc get_runc
        provide_module cni-plugins get_cni_plugins
        provide_module coredns get_coredns
        provide_images images "${kubernetes_versions[@]}"
        provide_mirror mirror containerd "${kubernetes_versions[@]}"
        ;;
    old-core) provide old-cluster-api "$(pins hack/tools/old-core)" get_cluster_api hack/tools/old-core "" ;;
    oldest)
        provide "kubernetes-$oldest_kubernetes_version" "" get_kubernetes $oldest_kubernetes_version
        provide oldest-cluster-api "$(pins hack/tools/oldest-core)" get_cluster_api hack/tools/oldest-core ""
        ;;
    newest)
        newest=$(module_version hack/tools/newest-kubernetes k8s.io/kubernetes)
        provide "kubernetes-$newest" "$(<hack/tools/newest-kubernetes/go.mod)" \
            build_kubernetes hack/tools/newest-kubernetes tool
        provide_module newest-containerd get_containerd
        provide_images newest-images "$newest"
        provide_mirror newest-mirror newest-containerd "$newest"
        ;;
    debian-13) provide debian-13 "$(<hack/host-root.sh)" get_host_root trixie ;;
    *) die "unknown group of tools '$group'; the top of hack/tools.sh lists them" ;;
    esac
done
