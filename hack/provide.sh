# shellcheck shell=bash
# For the scripts that get tools: a cache outside the checkout, and ways to fill it. Source it from the checkout's root.

cache=${XDG_CACHE_HOME:-$HOME/.cache}/byoh

die() {
    echo "error: $*" >&2
    exit 1
}

# sudo drops the proxy variables, without which debootstrap and apt-get may reach nothing.
as_root() {
    local proxy_variables=http_proxy,https_proxy,no_proxy
    if ((EUID == 0)); then "$@"; else sudo --preserve-env="$proxy_variables,${proxy_variables^^}" "$@"; fi
}

# Whether programs that are linked on this machine run on the lab's hosts, which have Debian 12's C library.
has_hosts_glibc() {
    printf '%s\n' "$(getconf GNU_LIBC_VERSION)" "glibc 2.36" | sort --check=quiet --version-sort
}

# provide NAME INPUTS RECIPE [ARG...]: has `RECIPE DIRECTORY ARG...` fill a directory of the cache, and links .tools/NAME to it.
# The directory's name holds a hash of the recipe and of the text INPUTS, so a change to either makes a new one.
provide() {
    local name=$1 inputs=$2 recipe=$3 hash directory
    shift 3
    hash=$({ declare -f "$recipe" && echo "$inputs" "$@"; } | cksum)
    directory=$cache/$name-${hash%% *}
    if [[ ! -d $directory ]]; then
        (
            if command -v flock >/dev/null; then flock 9; fi
            [[ ! -d $directory ]] || exit 0
            echo "Getting $name (once; kept in $cache)" >&2
            rm -rf "$directory.partial" 2>/dev/null || as_root rm -rf --one-file-system "$directory.partial"
            mkdir "$directory.partial"
            "$recipe" "$directory.partial" "$@" 9>&-
            mv "$directory.partial" "$directory"
        ) 9>"$cache/$name.lock"
    fi
    [[ .tools/$name -ef $directory ]] || ln -sfn "$directory" ".tools/$name"
}

architecture() {
    case $(uname -m) in
    x86_64) echo amd64 ;;
    aarch64 | arm64) echo arm64 ;;
    *) die "no tools are published for $(uname -m); use an amd64 or arm64 machine" ;;
    esac
}

# download URL FILE SHA256
download() {
    curl -fsSL --retry 3 -o "$2" "$1"
    [[ $(sha256sum <"$2") == "$3  -" ]] || die "$1 does not have the checksum $3"
}

# from_conda NAME PACKAGE...: installs into $cache/conda/NAME. Fails where micromamba or a package is missing.
from_conda() {
    local prefix=$cache/conda/$1
    shift
    [[ -d $prefix/bin ]] && return
    command -v micromamba >/dev/null &&
        micromamba create -q -y -r "$cache/conda" -p "$prefix" --override-channels -c conda-forge "$@" >&2
}

# keep FILE DIRECTORY: no symbolic link, because hosts see only the directory.
keep() {
    ln -L "$1" "$2" 2>/dev/null || cp "$1" "$2"
}

# has PROGRAM_OR_PATH
has() {
    [[ $1 == /* && -e $1 ]] || PATH=$PATH:/usr/sbin:/sbin command -v "$1" >/dev/null
}

# need PROGRAM_OR_PATH:DEBIAN_PACKAGE...
need() {
    local pair missing=()
    for pair; do
        has "${pair%:*}" || missing+=("${pair#*:}")
    done
    ((${#missing[@]})) || return 0
    has apt-get || die "this needs what Debian calls ${missing[*]}; install your system's packages for them"
    echo "Installing ${missing[*]}" >&2
    as_root apt-get -qq update
    as_root env DEBIAN_FRONTEND=noninteractive apt-get -qq install --no-install-recommends "${missing[@]}" >&2
}
