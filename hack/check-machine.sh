#!/usr/bin/env bash
# Says what this machine lacks for the lab, all at once and before the first long download. It changes nothing.
set -euo pipefail
cd "$(dirname "$0")/.."

# shellcheck source=hack/provide.sh
source hack/provide.sh

least_memory_gib=6
least_disk_gib=10
faults=()

check_programs() {
    local program
    has cargo || has "$HOME/.cargo/bin/cargo" || faults+=("cargo is not on PATH. Install Rust, from https://rustup.rs")
    for program in unshare nsenter setpriv flock; do
        has $program || faults+=("$program is missing. Install util-linux")
    done
    getconf GNU_LIBC_VERSION >/dev/null 2>&1 || faults+=("the C library is not glibc. Use a virtual machine that has it")
}

check_root() {
    local answer
    if ((EUID != 0)) && ! has sudo; then
        faults+=("the lab needs root. Run this as root, or install sudo")
    elif has unshare && ! answer=$(as_root unshare --mount --net --pid --fork --mount-proc true 2>&1); then
        faults+=("root cannot make namespaces here ($answer). Use the machine itself, or a virtual machine")
    fi
}

check_cgroups() {
    local controller
    for controller in cpu cpuset memory pids; do
        grep -qsw $controller /sys/fs/cgroup/cgroup.controllers || [[ -e /sys/fs/cgroup/$controller/tasks ]] ||
            faults+=("the cgroup controller $controller is off. Boot with cgroup_enable=$controller")
    done
    # Only the root of the hierarchy has no such file.
    [[ ! -e /sys/fs/cgroup/cgroup.type ]] ||
        faults+=("this is a container, whose cgroup cannot pass controllers on. Use a virtual machine")
}

check_kernel() {
    local module
    [[ -e /proc/config.gz || -e /boot/config-$(uname -r) || -e /lib/modules/$(uname -r)/config ]] ||
        faults+=("kubeadm needs the kernel's configuration. Put it in /boot/config-$(uname -r)")
    # A kernel that cannot load modules has what it has.
    [[ -e /proc/modules ]] && has modprobe || return 0
    for module in overlay veth bridge br_netfilter nf_tables; do
        [[ -d /sys/module/$module ]] || PATH=$PATH:/usr/sbin:/sbin modprobe --dry-run $module 2>/dev/null ||
            faults+=("the kernel has no module $module. Install its modules, or reboot if it was upgraded")
    done
}

check_room() {
    local directory
    (($(awk '$1 == "MemTotal:" { print $2 }' /proc/meminfo) >= least_memory_gib << 20)) ||
        faults+=("the lab needs $least_memory_gib GiB of memory")
    (($(getconf _NPROCESSORS_ONLN) >= 2)) || faults+=("kubeadm needs 2 CPUs")
    # The cache is filled once.
    for directory in /var/tmp "$([[ -d $cache ]] || echo "$HOME")"; do
        [[ -z $directory ]] || (($(df --output=avail -k "$directory" | tail -n 1) >= least_disk_gib << 20)) ||
            faults+=("under $least_disk_gib GiB is free in $directory. Make room")
    done
    case $(stat --file-system --format %T /var/tmp) in
    overlayfs | nfs) faults+=("the hosts' disks are overlays, which the file system of /var/tmp cannot hold") ;;
    esac
}

architecture >/dev/null
check_programs
check_root
check_cgroups
check_kernel
check_room
((${#faults[@]} == 0)) || die "this machine cannot run the lab:$(printf '\n  - %s' "${faults[@]}")"
