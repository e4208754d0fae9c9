#!/bin/bash
# Runs on a guest: prints every sysctl, unit, cgroup, link, packet rule and swap area, and its mounts and files. It leaves
# out what changes by itself, and what docs/concepts/installer.md says a release leaves.
set -euo pipefail

# The module's sysctls exist only while it is loaded. It is unloaded again, so that the agent finds the guest as it was.
if [[ ! -d /sys/module/nf_conntrack ]]; then
    modprobe nf_conntrack
    trap 'modprobe --remove nf_conntrack' EXIT
fi
# Docker gives a container a new veth each time it starts.
unnumbered() { sed -E 's/veth[0-9a-f]+(@if[0-9]+)?/veth/; s/ +/ /g'; }
counters='fs\.(aio-nr|dentry-state|file-nr|inode-|quota\.)|kernel\.(ns_last_pid|pty\.nr|random\.)|nf_conntrack_count'
# Made at each boot, from chance or from the memory that is free then.
of_the_boot='_key =|fs\.(file-max|epoll|fanotify)|threads-max|user\.max_|_reserve_kbytes|(tcp|udp)_mem|perf_event_max_sample'
# Without br_netfilter, bridges behave as they do at 0. The other modules' keys come with them, and are at their defaults.
of_modules='net\.bridge\..* = 0$|nf_conntrack_frag6|fs\.binfmt_misc'
sysctl --all 2>/dev/null | grep -Ev "$counters|$of_the_boot|$of_modules" | unnumbered

# Sessions come and go, and some services of systemd and D-Bus run only when they are asked for.
transient='session-|user[-@]|run-|dbus|systemd-|ldconfig|modprobe|\.device|dev-disk-by|binfmt|first-boot'
# With --root it reads the files itself: an emulated systemd can take longer than a D-Bus call may.
systemctl --root=/ list-unit-files --no-legend --full | awk '$2 != "transient" { print "unit file", $1, $2 }'
systemctl list-units --plain --no-legend --full | awk '{ print "unit", $1, $2, $3 }' | grep -Ev "$transient"
# Docker gives a container a new cgroup each time it starts.
find /sys/fs/cgroup -type d | grep -Ev "$transient|\.(mount|swap|socket)$" | sed -E 's/docker-[0-9a-f]+/docker-ID/'

ip -brief link | cut -d ' ' -f 1 | unnumbered
ip -4 -brief address | unnumbered
ip -4 route show table all
ip rule
ip netns
for tool in iptables ip6tables; do
    $tool-save | awk -v tool=$tool '/^\*/ { table = $0 } /^[:-]/ { sub(/ \[[0-9:]*\]$/, ""); print tool, table, $0 }'
done
nft list tables
awk '{ print "swap", $1, $2, $3, $5 }' /proc/swaps
findmnt --raw --noheadings --output TARGET,FSTYPE | grep -Ev "^/run/(user|credentials)|docker|binfmt"
cat /sys/kernel/security/apparmor/profiles
pgrep -l 'containerd|kube|etcd|pause|coredns' | cut -d' ' -f2- | sort | uniq -c || true

left=(/var/log /var/lib/containerd /var/lib/byoh/{bundles,journal.json,operations.json,bootstrap-logs,made-containerd-data,identity.json,claims,running})
left+=(/proc /sys /dev /run /tmp /var/tmp /var/cache /var/lib/{docker,systemd,wtmpdb} /usr/share /usr/lib/modules/*)
skip=()
for path in "${left[@]}"; do skip+=(-path "$path" -prune -o); done
find / "${skip[@]}" -type d -printf '%p/ %m %U:%G\n' -o -printf '%p %y %m %U:%G %s %l\n'
find /etc -type f -exec sha256sum {} +
