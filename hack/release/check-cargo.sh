#!/usr/bin/env bash
# Tries the ways in through cargo: `cargo install` from the last commit's git URL and from a packaged crate, and
# whether the code is fit for macOS. All reuse the release's dependencies, and leave our own code unoptimised.
set -euo pipefail
cd "$(dirname "$0")/../.."
# shellcheck source=hack/release/common.sh
source hack/release/common.sh

checkout=$PWD
new_work_directory
target=$(machine "$(architecture)")-unknown-linux-musl
use_target "$target"

# try_install NAME ARGUMENT...
try_install() {
    local root=$work/$1 binary
    shift
    (cd "$work" && cargo install --quiet --locked --root "$root" --target "$target" \
        --config profile.release.package.byoh.opt-level=0 "$@")
    for binary in byoh-controller-manager byohctl; do
        [[ $("$root/bin/$binary" --version) == "$binary "*"$version" ]] || die "the installed $binary does not run"
    done
    [[ -x $root/bin/byoh-hostagent ]] || die "byoh-hostagent was not installed"
    cargo clean --quiet --release --target "$target" --package byoh
}

echo "==> cargo install from a git URL"
# A copy, since cargo would take the default branch of the checkout and not its HEAD.
git init --quiet "$work/byoh.git"
git -C "$work/byoh.git" pull --quiet "$checkout" HEAD
try_install from-git --git "file://$work/byoh.git" byoh

echo "==> cargo install from a packaged crate"
cargo package --quiet --locked --no-verify --allow-dirty --package byoh --target-dir "$work/target"
tar -C "$work" -xzf "$work/target/package/byoh-$version.crate"
try_install from-crate --path "$work/byoh-$version"

echo "==> cargo check for macOS"
target=aarch64-apple-darwin
use_target $target
# ring's C files need Apple's SDK, and a check does not need them: this stands in for its build script.
links=$(cargo pkgid ring | sed 's/.*@/ring_core_/; s/\./_/g; s/$/_/')
cargo clean --quiet --release --target $target --package byoh
cargo check --quiet --release --locked --target $target --config "target.$target.$links.rustc-cfg=[]"
