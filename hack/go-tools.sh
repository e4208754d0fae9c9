# shellcheck shell=bash
# Recipes for the tools that are built from the Go modules pinned under hack/tools/. Source it after hack/provide.sh.

go_version=1.26.8

get_go() {
    local out=$1 version=$2 url
    if from_conda go "go-nocgo=${version%.*}"; then
        ln -s "${cache:?}/conda/go/bin" "$out/bin"
    else
        url=https://dl.google.com/go/go$version.linux-$(architecture).tar.gz
        download "$url" "$out/go.tar.gz" "$(curl -fsSL "$url.sha256")"
        tar -C "$out" --strip-components=1 -xzf "$out/go.tar.gz"
        rm "$out/go.tar.gz"
    fi
}

need_go() {
    # Fails with no Go, and with one too old for go.mod that cannot fetch a newer one.
    go -C hack/tools/cni-plugins list -m >/dev/null 2>&1 && return
    provide go "" get_go $go_version
    PATH=$PWD/.tools/go/bin:$PATH
}

# go_build MODULE OUTPUT LINKER_FLAGS ARGUMENT...: static, and without debug information, which takes time to make.
go_build() {
    need_go
    CGO_ENABLED=${CGO_ENABLED:-0} GOGC=${GOGC:-200} \
        go -C "$1" build -buildvcs=false -gcflags=all=-dwarf=false -ldflags="-s $3" -o "$2" "${@:4}"
}

# module_version MODULE DEPENDENCY: without its v.
module_version() {
    awk -v name="$2" '$1 == "require" { $1 = ""; $0 = $0 } $1 == name && $2 ~ /^v/ { print substr($2, 2) }' "$1/go.mod"
}

pins() {
    grep -E 'sigs.k8s.io/cluster-api v|go.etcd.io/etcd/server/v3 v' "$1/go.mod"
}

# provide_module NAME RECIPE: for a tool that has the module hack/tools/NAME to itself.
provide_module() {
    provide "$1" "$(cat "hack/tools/$1"/*)" "$2" "hack/tools/$1"
}

get_etcd() {
    go_build "$2" "$1/etcd" "" go.etcd.io/etcd/server/v3
}

get_etcdutl() {
    go_build "$2" "$1/etcdutl" "" go.etcd.io/etcd/etcdutl/v3
}

# Builds clusterctl and the three controllers, and lays their manifests out as a clusterctl repository.
get_cluster_api() {
    local out=$1 module=$2 core=$3 version source provider name folder components
    go_build "$module" "$out/clusterctl" "" sigs.k8s.io/cluster-api/cmd/clusterctl
    read -r version source < <(go -C "$module" list -m -f '{{.Version}} {{.Dir}}' sigs.k8s.io/cluster-api)
    for provider in "cluster-api:$core:core" bootstrap-kubeadm:/bootstrap/kubeadm:bootstrap \
        control-plane-kubeadm:/controlplane/kubeadm:control-plane; do
        IFS=: read -r name folder components <<<"$provider"
        go_build "$module" "$out/$name" "" "sigs.k8s.io/cluster-api$folder"
        mkdir -p "$out/repository/$name/$version"
        install -m 644 "$source/metadata.yaml" "$out/repository/$name/$version"
        .tools/kustomize/kustomize build "$source$folder/config/default" \
            >"$out/repository/$name/$version/$components-components.yaml"
    done
}

# These three write FOLDER/bin, and FOLDER/version for hack/mirror.sh.
get_containerd() {
    local name=github.com/containerd/containerd/v2
    module_version "$2" $name >"$1/version"
    go_build "$2" "$1/bin/" "-X $name/version.Version=v$(<"$1/version")" tool
}

get_runc() {
    module_version "$2" github.com/opencontainers/runc >"$1/version"
    CGO_ENABLED=1 go_build "$2" "$1/bin/" "-extldflags -static" -tags seccomp,netgo,osusergo tool
}

get_cni_plugins() {
    module_version "$2" github.com/containernetworking/plugins >"$1/version"
    go_build "$2" "$1/bin/" "" tool
}

# get_crictl FOLDER KUBERNETES_VERSION: from one source for every series, but with the version that the installer expects.
get_crictl() {
    go_build hack/tools/crictl "$1/crictl" "-X sigs.k8s.io/cri-tools/pkg/version.Version=v${2%.*}.0" tool
}

get_coredns() {
    go_build "$2" "$1/coredns" "" .
}

# build_kubernetes FOLDER MODULE PACKAGE...: for a version that conda-forge lacks.
build_kubernetes() {
    local out=$1 module=$2 version major minor package stamps=
    version=$(module_version "$module" k8s.io/kubernetes)
    IFS=. read -r major minor _ <<<"$version"
    for package in k8s.io/component-base/version k8s.io/client-go/pkg/version; do
        stamps+=" -X $package.gitVersion=v$version -X $package.gitMajor=$major -X $package.gitMinor=$minor"
    done
    go_build "$module" "$out/" "$stamps" "${@:3}"
}
