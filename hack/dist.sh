#!/usr/bin/env bash
# Writes a clusterctl repository to dist/. BYOH_IMAGE, if set, becomes the default image in it.
#
# A release series has one contract, and clusterctl up to v1.10 takes only v1beta1. So each build is there twice: as
# itself, and with v1beta1 templates in the series 0.6, where v0.7.2 is v0.6.702.
set -euo pipefail
cd "$(dirname "$0")/.."

version=$(sed -n 's/^version = "\(.*\)"/\1/p' Cargo.toml)
IFS=.- read -r _ minor patch _ <<<"$version"
repository=dist/infrastructure-byoh
v1beta2=$repository/v$version
v1beta1=$repository/v0.6.$((minor * 100 + patch))

hack/tools.sh kustomize
components=$(.tools/kustomize/kustomize build config/default)
default_image=localhost/byoh-controller-manager:v$version
for directory in "$v1beta2" "$v1beta1"; do
    mkdir -p "$directory"
    rm -f "$directory"/*.yaml
    echo "${components/$default_image/${BYOH_IMAGE:-$default_image}}" >"$directory/infrastructure-components.yaml"
    cp config/metadata.yaml "$directory"
done
# It needs Kubernetes 1.29, which the older Cluster API does not.
{ echo ---; cat config/flow-control/flow-control.yaml; } >>"$v1beta2/infrastructure-components.yaml"
cp config/flow-control/flow-control.yaml "$v1beta1"
cp config/templates/*.yaml "$v1beta2"
cp config/kamaji/rbac.yaml "$v1beta2/kamaji-rbac.yaml"
cp config/templates/v1beta1/*.yaml "$v1beta1"

cat <<TEXT
# Wrote $v1beta2, and for Cluster API up to v1.10 $v1beta1.
# clusterctl's own byoh entry names the abandoned Go provider.
# To use this one instead, put these lines in ~/.config/cluster-api/clusterctl.yaml:
providers:
  - name: byoh
    type: InfrastructureProvider
    url: file://$(pwd | sed 's/%/%25/g; s/ /%20/g; s/#/%23/g')/$repository/latest/infrastructure-components.yaml
TEXT
