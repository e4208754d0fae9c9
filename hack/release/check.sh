#!/usr/bin/env bash
# Tries the files of dist/release/ that need no lab, on a copy outside the checkout.
set -euo pipefail
cd "$(dirname "$0")/../.."
# shellcheck source=hack/release/common.sh
source hack/release/common.sh

need jq:jq readelf:binutils skopeo:skopeo rpm:rpm
new_work_directory
cp -r "$release" "$work/release"
cd "$work/release"

# expect WHAT ACTUAL EXPECTED
expect() {
    [[ $2 == "$3" ]] || die "$1 is '$2', not '$3'"
}

echo "==> Checksums and the SBOM"
sha256sum --check --quiet SHA256SUMS
expect "the list in SHA256SUMS" "$(cut -c67- SHA256SUMS | sort)" "$(find . -type f ! -name SHA256SUMS -printf '%P\n' | sort)"
for file in "byoh-$version.tgz" enroll-hosts.yaml infrastructure-components.yaml metadata.yaml cluster-template.yaml; do
    [[ -s $file ]] || die "the release lacks $file"
done
grep -qF ":=$image}" infrastructure-components.yaml || die "the components do not name $image"
[[ $(tar -xOf "byoh-$version.tgz" byoh/values.yaml) == *"repository: ${image%:*}"* ]] || die "the chart does not name $image"
for crate in kube rustls; do
    jq -e --arg crate $crate 'any(.packages[]; .name == $crate)' "byoh_v$version.spdx.json" >/dev/null ||
        die "the SBOM lacks $crate"
done

for arch in amd64 arm64; do
    echo "==> Programs, packages and the image for $arch"
    processor=$([[ $arch == amd64 ]] && echo X86-64 || echo AArch64)
    for binary in {byoh-controller-manager,byoh-hostagent,byohctl}"_v${version}_linux_$arch"; do
        elf=$(LC_ALL=C readelf --file-header --program-headers --dynamic --version-info "$binary")
        [[ $elf == *Machine:*$processor* ]] || die "$binary is not for $processor"
        if grep -E 'INTERP|NEEDED|GLIBC_' <<<"$elf"; then die "$binary needs the host's libraries"; fi
    done

    agent=$(sha256sum <"byoh-hostagent_v${version}_linux_$arch")
    deb=byoh-hostagent_${package_version}_$arch.deb
    rpm=byoh-hostagent-$package_version-1.$(machine $arch).rpm
    expect "the deb's architecture" "$(dpkg-deb --field "$deb" Architecture)" $arch
    expect "the deb's agent" "$(dpkg-deb --fsys-tarfile "$deb" | tar -xO ./usr/bin/byoh-hostagent | sha256sum)" "$agent"
    query=(rpm --dbpath "$work/rpm" --query --package "$rpm")
    expect "the rpm's architecture" "$("${query[@]}" --queryformat '%{ARCH}')" "$(machine $arch)"
    expect "the rpm's agent" "$("${query[@]}" --dump | awk '$1 == "/usr/bin/byoh-hostagent" { print $4 "  -" }')" "$agent"

    manager=byoh-controller-manager_v${version}_linux_$arch
    expect "the image's name" "$(tar -xOf "$manager.tar" manifest.json | jq -r '.[].RepoTags[]')" "$image"
    skopeo --tmpdir "$work" copy --quiet "docker-archive:$manager.tar" "dir:$work/$arch"
    summary='[.os, .architecture, .config.User, .config.Entrypoint[]] | join(" ")'
    expect "the image" "$(skopeo inspect --config "dir:$work/$arch" | jq -r "$summary")" "linux $arch 65532:65532 /manager"
    layer=$work/$arch/$(jq -r '.layers[].digest | ltrimstr("sha256:")' "$work/$arch/manifest.json")
    expect "the image's content" "$(tar -tvf "$layer" | awk '{ print $1, $NF }')" "-rwxr-xr-x manager"
    expect "the image's manager" "$(tar -xOf "$layer" manager | sha256sum)" "$(sha256sum <"$manager")"
done

for binary in byoh-controller-manager byohctl; do
    said=$("./${binary}_v${version}_linux_$(architecture)" --version)
    [[ $said == "$binary "*"$version" ]] || die "$binary says '$said'"
done
