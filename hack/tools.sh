#!/usr/bin/env bash
# Gets the tools that the tests and the demo need, once, into a cache outside the checkout, and links each from .tools/.
#
#   hack/tools.sh [kustomize] [helm] [prometheus] [lab] [old-core] [oldest] [debian-13]      all but the last two by default
set -euo pipefail
cd "$(dirname "$0")/.."

# shellcheck source=hack/provide.sh
source hack/provide.sh

kubernetes_versions=(1.34.3 1.33.4)
# The closest to 1.26 that conda-forge has.
oldest_kubernetes_version=1.25.3
kustomize_version=5.8.1
helm_version=4.2.0
prometheus_version=2.42.0
go_version=1.26.8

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

get_go() {
    local out=$1 version=$2 url
    if from_conda go "go-nocgo=${version%.*}"; then
        ln -s "$cache/conda/go/bin" "$out/bin"
    else
        url=https://dl.google.com/go/go$version.linux-$(architecture).tar.gz
        download "$url" "$out/go.tar.gz" "$(curl -fsSL "$url.sha256")"
        tar -C "$out" --strip-components=1 -xzf "$out/go.tar.gz"
        rm "$out/go.tar.gz"
    fi
}

need_go() {
    # Fails with no Go, and with one too old for go.mod that cannot fetch a newer one.
    go -C hack/tools list -m >/dev/null 2>&1 && return
    provide go "" get_go $go_version
    PATH=$PWD/.tools/go/bin:$PATH
}

get_etcd() {
    need_go
    CGO_ENABLED=0 go -C hack/tools build -o "$1/etcd" go.etcd.io/etcd/server/v3
}

# Builds clusterctl and the three controllers, and lays their manifests out as a clusterctl repository.
get_cluster_api() {
    local out=$1 module=$2 core=$3 version source provider name folder components
    need_go
    export CGO_ENABLED=0
    go -C "$module" build -o "$out/clusterctl" sigs.k8s.io/cluster-api/cmd/clusterctl
    read -r version source < <(go -C "$module" list -m -f '{{.Version}} {{.Dir}}' sigs.k8s.io/cluster-api)
    for provider in "cluster-api:$core:core" bootstrap-kubeadm:/bootstrap/kubeadm:bootstrap \
        control-plane-kubeadm:/controlplane/kubeadm:control-plane; do
        IFS=: read -r name folder components <<<"$provider"
        go -C "$module" build -o "$out/$name" "sigs.k8s.io/cluster-api$folder"
        mkdir -p "$out/repository/$name/$version"
        install -m 644 "$source/metadata.yaml" "$out/repository/$name/$version"
        .tools/kustomize/kustomize build "$source$folder/config/default" \
            >"$out/repository/$name/$version/$components-components.yaml"
    done
}

get_host_root() {
    [[ -x /usr/sbin/debootstrap ]] || command -v debootstrap >/dev/null ||
        die "the lab makes its hosts with debootstrap; install the package of that name"
    as_root unshare --mount --uts --pid --fork --mount-proc hack/host-root.sh "$@"
}

get_images() {
    hack/images.sh "$1" "${kubernetes_versions[@]}"
}

get_mirror() {
    hack/mirror.sh "$1" "$(architecture)" "${kubernetes_versions[@]}"
}

pins() {
    grep -E 'sigs.k8s.io/cluster-api v|go.etcd.io/etcd/server/v3 v' "$1/go.mod"
}

(($#)) || set -- helm prometheus lab old-core
[[ $* =~ ^((kustomize|helm) ?)+$ || $(uname -s) == Linux ]] ||
    die "the lab needs Linux; run this in a Linux virtual machine"
mkdir -p "$cache" .tools
provide kustomize "" get_kustomize $kustomize_version
for group; do
    case $group in
    kustomize) ;;
    helm) provide helm "" get_helm $helm_version ;;
    prometheus) provide prometheus "" get_prometheus $prometheus_version ;;
    lab)
        ((EUID == 0)) || command -v sudo >/dev/null || die "the lab needs root; run this as root, or install sudo"
        need curl:curl debootstrap:debootstrap ip:iproute2 readelf:binutils xz:xz-utils
        provide host-root "$(<hack/host-root.sh)" get_host_root bookworm
        for version in "${kubernetes_versions[@]}"; do
            provide "kubernetes-$version" "" get_kubernetes "$version"
        done
        provide etcd "$(pins hack/tools)" get_etcd
        provide cluster-api "$(pins hack/tools)" get_cluster_api hack/tools /core
        provide images "$(cat hack/images.sh hack/images/* hack/host-root.sh && pins hack/tools) ${kubernetes_versions[*]}" get_images
        provide mirror "$(cat hack/mirror.sh hack/host-root.sh) ${kubernetes_versions[*]}" get_mirror
        ;;
    old-core) provide old-cluster-api "$(pins hack/tools/old-core)" get_cluster_api hack/tools/old-core "" ;;
    oldest)
        provide "kubernetes-$oldest_kubernetes_version" "" get_kubernetes $oldest_kubernetes_version
        provide oldest-cluster-api "$(pins hack/tools/oldest-core)" get_cluster_api hack/tools/oldest-core ""
        ;;
    debian-13) provide debian-13 "$(<hack/host-root.sh)" get_host_root trixie ;;
    *) die "unknown group of tools '$group'; choose from kustomize, helm, prometheus, lab, old-core, oldest and debian-13" ;;
    esac
done
