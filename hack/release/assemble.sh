#!/usr/bin/env bash
# Adds to dist/release/ what no processor matters to: clusterctl's files, the chart, the playbook, an SBOM, and last
# the checksums of all that is there.
set -euo pipefail
cd "$(dirname "$0")/../.."
# shellcheck source=hack/release/common.sh
source hack/release/common.sh

hack/tools.sh helm
hack/release/tools.sh syft
new_work_directory

cp "dist/infrastructure-byoh/v$version"/*.yaml "$release"
sed "s/@VERSION@/$version/" packaging/ansible/enroll-hosts.yaml >"$release/enroll-hosts.yaml"
(cd dist && tar -czf "$release/infrastructure-byoh_v$version.tar.gz" --sort=name --mtime="@$SOURCE_DATE_EPOCH" \
    --owner=0 --group=0 "infrastructure-byoh/v$version" infrastructure-byoh/v0.6.???)
cp -r charts/byoh "$work/chart"
sed -i "s|^  repository: .*|  repository: ${image%:*}|" "$work/chart/values.yaml"
[[ ${image##*:} == "v$version" ]] || sed -i "s|^  tag: .*|  tag: \"${image##*:}\"|" "$work/chart/values.yaml"
.tools/helm/helm package "$work/chart" --destination "$release" >/dev/null

cp Cargo.lock "$work"
SYFT_CHECK_FOR_APP_UPDATE=false .tools/syft/syft scan "dir:$work" --quiet --source-name byoh --source-version "$version" \
    --output "spdx-json=$release/byoh_v$version.spdx.json"

cd "$release"
rm -f SHA256SUMS
sha256sum -- * >"$work/sums"
install -m 644 "$work/sums" SHA256SUMS
echo "Wrote dist/release"
