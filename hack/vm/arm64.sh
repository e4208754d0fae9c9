#!/usr/bin/env bash
# Gets what the arm64 guest of `make vm-test` needs: its root, a mirror to install from, and the agent.
#
#   hack/vm/arm64.sh [root] [mirror] [agent]      all by default
set -euo pipefail
cd "$(dirname "$0")/../.."

# shellcheck source=hack/release/common.sh
source hack/release/common.sh
# shellcheck source=hack/go-tools.sh
source hack/go-tools.sh

# The packages' scripts run under qemu-user.
get_root() {
    need qemu-aarch64-static:qemu-user-static
    as_root unshare --mount --uts --pid --fork --mount-proc \
        tests/lab/scripts/with-arm64.sh hack/vm/root.sh "$1" new bookworm arm64
}

# Only what an installation puts on a host, of the newest Kubernetes, which is the one that is built from source.
get_mirror() {
    local out=$1 version=$2 tools=$1/tools
    need aarch64-linux-gnu-gcc:gcc-aarch64-linux-gnu /usr/aarch64-linux-gnu/lib/libc.a:libc6-dev-arm64-cross
    mkdir -p "$tools"/{containerd,runc,cni-plugins}
    export GOARCH=arm64 CC=aarch64-linux-gnu-gcc
    build_kubernetes "$tools/kubernetes-$version" hack/tools/newest-kubernetes k8s.io/kubernetes/cmd/kube{adm,let,ctl}
    get_containerd "$tools/containerd" hack/tools/newest-containerd
    get_cni_plugins "$tools/cni-plugins" hack/tools/cni-plugins
    get_crictl "$tools/crictl-$version" "$version"
    # No container runs, so runc does without libseccomp.
    module_version hack/tools/runc github.com/opencontainers/runc >"$tools/runc/version"
    CGO_ENABLED=1 go_build hack/tools/runc "$tools/runc/bin/" "-extldflags -static" -tags netgo,osusergo tool
    TOOLS=$tools hack/mirror.sh "$out" arm64 containerd "$version"
    rm -r "$tools"
}

build_agent() (
    use_target aarch64-unknown-linux-musl
    cargo build --locked --target aarch64-unknown-linux-musl --bin byoh-hostagent
    install "$CARGO_TARGET_DIR/aarch64-unknown-linux-musl/debug/byoh-hostagent" .tools/arm64-agent
)

(($#)) || set -- root mirror agent
for part; do
    case $part in
    root)
        need qemu-system-aarch64:qemu-system-arm
        provide guest-arm64 "$(<hack/vm/root.sh)" get_root
        ;;
    mirror)
        provide arm64-mirror "$(cat hack/mirror.sh hack/tools/{newest-*,cni-plugins,crictl,runc}/go.mod)" \
            get_mirror "$(module_version hack/tools/newest-kubernetes k8s.io/kubernetes)"
        ;;
    agent) build_agent ;;
    *) die "unknown part '$part'; choose from root, mirror and agent" ;;
    esac
done
