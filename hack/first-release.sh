#!/usr/bin/env bash
# Builds v0.6.0 from this repository's history into .tools/v0.6.0, for the test that upgrades from it.
set -euo pipefail
cd "$(dirname "$0")/.."
# shellcheck source=hack/provide.sh
source hack/provide.sh

build() {
    local directory=$1 commit=$2 source=$1/source
    mkdir "$source" "$directory/repository"
    git archive "$commit" | tar -x -C "$source" || die "commit $commit is missing; run \`git fetch --unshallow\`"
    .tools/kustomize/kustomize build "$source/config/default" -o "$directory/repository/infrastructure-components.yaml"
    cp "$source/config/metadata.yaml" "$source"/config/templates/*.yaml "$directory/repository"
    cargo build --locked --manifest-path "$source/Cargo.toml" --target-dir "$cache/v0.6.0-target" --bins
    cp "$cache"/v0.6.0-target/debug/{byoh-controller-manager,byoh-hostagent} "$directory"
    rm -rf "$source" "$cache/v0.6.0-target"
}

hack/tools.sh kustomize
provide v0.6.0 "" build 4e461bd
