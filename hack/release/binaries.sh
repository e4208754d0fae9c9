#!/usr/bin/env bash
# Builds the three binaries for Linux into dist/release/. They are static, so no host's C library matters.
#
#   hack/release/binaries.sh amd64|arm64
set -euo pipefail
cd "$(dirname "$0")/../.."
# shellcheck source=hack/release/common.sh
source hack/release/common.sh

arch=$1
target=$(machine "$arch")-unknown-linux-musl
binaries=(byoh-controller-manager byoh-hostagent byohctl)
use_target "$target"

# Cargo judges our own code by modification times, and those say nothing across clones.
sources=$({
    rustc --version
    find Cargo.toml Cargo.lock src config/agent hack/release/common.sh -type f -print0 | LC_ALL=C sort -z | xargs -0 sha256sum
} | sha256sum)
built=$CARGO_TARGET_DIR/built-$arch
if [[ $(cat "$built/sources" 2>/dev/null) != "$sources" ]]; then
    rm -rf "$built"
    cargo clean --quiet --release --target "$target" --package byoh
    cargo build --release --locked --target "$target"
    install -D -t "$built" "${binaries[@]/#/$CARGO_TARGET_DIR/$target/release/}"
    echo "$sources" >"$built/sources"
fi
for binary in "${binaries[@]}"; do
    install -m 755 "$built/$binary" "$(release_file "$binary" "$arch")"
done
