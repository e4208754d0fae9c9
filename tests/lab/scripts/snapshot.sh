#!/bin/bash
# Runs on a real host: prints its files, units, swap, sysctls, pod cgroups and mounts, and packet filter tables, but for
# what docs/concepts/installer.md says a release leaves.
set -euo pipefail
left=(/var/log /var/lib/containerd /var/lib/byoh/{bundles,journal.json,operations.json,bootstrap-logs,made-containerd-data})
# The kernel's files, the lab's own, and those that go with a reboot.
left+=(/proc /sys /dev /opt/lab /run /tmp /var/tmp)
skip=()
for path in "${left[@]}"; do skip+=(-path "$path" -prune -o); done

# The agent makes these two directories when it first needs them. What is in them counts.
find / "${skip[@]}" -type d ! -path /var/lib/byoh/claims ! -path /var/lib/byoh/running -printf '%p/ %m %U:%G\n' \
    -o ! -type d -printf '%p %y %m %U:%G %s %l\n'
# A file that is older than the host's first boot has not been written since.
find / "${skip[@]}" -type f \( -path '/etc/*' -o -cnewer /etc/hostname \) -exec sha256sum {} +

systemctl list-unit-files --type=service,swap --no-legend --full | awk '$2 != "transient" { print $1, $2 }'
# D-Bus starts when it is first asked for, and some units of the system run only on the first boot.
systemctl list-units --type=service,swap,slice --plain --no-legend --full | awk '$1 !~ /^(run-|dbus|system|ldconfig)/ { print $1, $2, $3 }'
cat /proc/swaps
cd /proc/sys
grep -H . net/ipv4/ip_forward net/ipv{4,6}/conf/all/* kernel/panic{,_on_oops} vm/overcommit_memory fs/inotify/max_user_* -s ||
    true
grep -sH . net/bridge/bridge-nf-call-ip{,6}tables net/netfilter/nf_conntrack_tcp_timeout_{established,close_wait} || true
find /sys/fs/cgroup -name 'kubepods*' -prune
findmnt --raw --noheadings --output TARGET | grep -E 'netns|sandboxes|kubelet' || true
nft list tables
