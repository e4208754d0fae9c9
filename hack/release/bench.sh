#!/usr/bin/env bash
# Measures the binaries of a release, for this machine's processor. The arguments are those of `byoh-lab bench`.
set -euo pipefail
cd "$(dirname "$0")/../.."
# shellcheck source=hack/release/common.sh
source hack/release/common.sh

arch=$(uname -m | sed 's/x86_64/amd64/; s/aarch64/arm64/')
target=$(machine "$arch")-unknown-linux-musl
hack/release/binaries.sh "$arch"
# The lab runs the binaries that lie beside it.
for binary in byoh-controller-manager byoh-hostagent byohctl; do
    install -D "$(release_file "$binary" "$arch")" "dist/bench/$binary"
done
(
    # It shares the processors with what it measures, so it is optimised too. With --workspace it needs no second
    # build of the dependencies.
    use_target "$target"
    cargo clean --quiet --release --target "$target" --package byoh-herd --package byoh-lab
    cargo build --release --locked --target "$target" --workspace --bin byoh-herd --bin byoh-lab
    install "$CARGO_TARGET_DIR/$target"/release/byoh-{herd,lab} dist/bench/
)
exec dist/bench/byoh-lab bench "$@"
