# shellcheck shell=bash disable=SC2034
# What the release scripts share. Source it from the checkout's root.

# shellcheck source=hack/provide.sh
source hack/provide.sh

version=$(sed -n 's/^version = "\(.*\)"/\1/p' Cargo.toml)
# To dpkg and rpm, a version with ~ comes before the one without.
package_version=${version/-/\~}
release=$PWD/dist/release
image=${BYOH_IMAGE:-localhost/byoh-controller-manager:v$version}
# Of the newest commit, so that building twice gives the same archives.
export SOURCE_DATE_EPOCH=${SOURCE_DATE_EPOCH:-$(git log -1 --format=%ct 2>/dev/null || date +%s)}
mkdir -p "$cache" "$release" .tools

# machine ARCHITECTURE: its name in Rust, rpm and qemu.
machine() {
    case $1 in
    amd64) echo x86_64 ;;
    arm64) echo aarch64 ;;
    *) die "unknown architecture '$1'; choose amd64 or arm64" ;;
    esac
}

# release_file PROGRAM ARCHITECTURE
release_file() {
    echo "$release/$1_v${version}_linux_$2"
}

# new_work_directory: sets $work to a directory outside the checkout, which goes when the script ends.
new_work_directory() {
    work=$(mktemp -d)
    trap 'chmod -R u+w "$work" && rm -rf "$work"' EXIT
}

# use_target TRIPLE: makes cargo ready to build for it, in a directory that all clones share and take turns in.
use_target() {
    [[ -d $(rustc --print target-libdir --target "$1") ]] || rustup target add "$1" ||
        die "Rust's standard library for $1 is missing; install Rust with rustup"
    export CARGO_TARGET_DIR=$cache/release-target CARGO_INCREMENTAL=0
    # With it, ring and all that depends on ring would be built again after each commit.
    unset SOURCE_DATE_EPOCH
    exec 8>"$CARGO_TARGET_DIR.lock"
    if command -v flock >/dev/null; then flock 8; fi
    [[ $(uname -s) == Linux ]] || return 0
    # ring's few C files need no C library, and Rust brings musl and a linker, so clang is the whole cross toolchain.
    need clang:clang llvm-ar:llvm
    local name=${1//-/_}
    export "CC_$name=clang" "AR_$name=llvm-ar" "CARGO_TARGET_${name^^}_LINKER=rust-lld"
    export "CFLAGS_$name=-ffreestanding -fbuiltin -nostdlibinc -DRING_CORE_NOSTDLIBINC"
}
