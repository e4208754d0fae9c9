#!/usr/bin/env bash
# Gets the tools that only a release needs, once, into the cache, and links each from .tools/.
#
#   hack/release/tools.sh [actionlint] [syft] [release-host]
set -euo pipefail
cd "$(dirname "$0")/../.."
# shellcheck source=hack/release/common.sh
source hack/release/common.sh

# get_from_github DIRECTORY OWNER NAME VERSION
get_from_github() {
    local out=$1 name=$3 version=$4 url=https://github.com/$2/$3/releases/download/v$4 archive
    if from_conda "$name" "$name=$version"; then
        keep "$cache/conda/$name/bin/$name" "$out"
    else
        archive=${name}_${version}_$(uname -s | tr '[:upper:]' '[:lower:]')_$(architecture).tar.gz
        download "$url/$archive" "$out/$archive" \
            "$(curl -fsSL "$url/${name}_${version}_checksums.txt" | awk -v file="$archive" '$2 == file { print $1 }')"
        tar -C "$out" -xzf "$out/$archive" "$name"
        rm "$out/$archive"
    fi
}

get_release_host() {
    as_root unshare --mount --uts --pid --fork --mount-proc hack/release/host-root.sh "$@"
}

for tool; do
    case $tool in
    actionlint) provide actionlint "" get_from_github rhysd actionlint 1.7.12 ;;
    syft) provide syft "" get_from_github anchore syft 1.44.0 ;;
    release-host)
        hack/tools.sh lab
        provide release-host "$(<hack/release/host-root.sh)" get_release_host "$(realpath .tools/host-root)"
        ;;
    *) die "unknown tool '$tool'; choose from actionlint, syft and release-host" ;;
    esac
done
