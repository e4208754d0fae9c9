#!/usr/bin/env bash
# Measures the programs of a release, for this machine's processor. The arguments are those of `byoh-lab bench`.
set -euo pipefail
cd "$(dirname "$0")/../.."
# shellcheck source=hack/release/common.sh
source hack/release/common.sh

arch=$(uname -m | sed 's/x86_64/amd64/; s/aarch64/arm64/')
target=$(machine "$arch")-unknown-linux-musl
hack/release/binaries.sh "$arch"
# The lab runs the programs that lie beside it.
for program in byoh-controller-manager byoh-hostagent byohctl; do
    install -D "$(release_file "$program" "$arch")" "dist/bench/$program"
done
(
    # It shares the processors with what it measures, so it is optimised too. With --workspace it needs no second
    # build of the dependencies.
    use_target "$target"
    cargo clean --quiet --release --target "$target" --package byoh-lab
    cargo build --release --locked --target "$target" --workspace --bin byoh-lab
    install "$CARGO_TARGET_DIR/$target/release/byoh-lab" dist/bench/
)
exec dist/bench/byoh-lab bench "$@"
