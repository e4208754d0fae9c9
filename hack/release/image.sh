#!/usr/bin/env bash
# Builds the Dockerfile around the release's manager, with no daemon and no base image, into an archive in dist/release/.
#
#   BYOH_IMAGE=NAME:TAG hack/release/image.sh amd64|arm64
set -euo pipefail
cd "$(dirname "$0")/../.."
# shellcheck source=hack/release/common.sh
source hack/release/common.sh

arch=$1
[[ $image =~ ^[^/]*([.:][^/]*|localhost)/[^:@]+:[^/:@]+$ ]] ||
    die "BYOH_IMAGE is '$image'; give it a registry and a tag, as in registry.example.org/byoh-controller-manager:v$version"
need buildah:buildah
new_work_directory
buildah=(buildah --root "$work/storage" --runroot "$work/run" --storage-driver vfs)

"${buildah[@]}" build --quiet --isolation chroot --pull-never --format docker --timestamp "$SOURCE_DATE_EPOCH" \
    --platform "linux/$arch" --build-arg "TARGETARCH=$arch" --build-arg BINARY=release --tag "$image" . >/dev/null
"${buildah[@]}" push --quiet "$image" "docker-archive:$work/image.tar:$image"
install -m 644 "$work/image.tar" "$(release_file byoh-controller-manager "$arch").tar"
