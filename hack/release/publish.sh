#!/usr/bin/env bash
# Pushes the images of a release, as one name for both architectures, and its chart. Log in to the registry first.
#
#   BYOH_IMAGE=NAME:TAG hack/release/publish.sh oci://REGISTRY/PATH
set -euo pipefail
cd "$(dirname "$0")/../.."
# shellcheck source=hack/release/common.sh
source hack/release/common.sh

charts=${1:?name the registry for the chart, as in oci://registry.example.org/charts}
grep -qF ":=$image}" "$release/infrastructure-components.yaml" ||
    die "dist/release names another image than $image; build it with the same BYOH_IMAGE"
need buildah:buildah
hack/tools.sh helm
new_work_directory
buildah=(buildah --root "$work/storage" --runroot "$work/run" --storage-driver vfs)

"${buildah[@]}" manifest create both >/dev/null
for arch in amd64 arm64; do
    "${buildah[@]}" manifest add both "docker-archive:$(release_file byoh-controller-manager $arch).tar" >/dev/null
done
"${buildah[@]}" manifest push --quiet --all both "docker://$image"
.tools/helm/helm push "$release/byoh-$version.tgz" "$charts"
