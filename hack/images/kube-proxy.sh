#!/bin/sh
# The size of the connection table is the whole kernel's. A lab host shares that with the machine, and cannot set it.
set -e
limit=/proc/sys/net/netfilter/nf_conntrack_max
if size=$(cat $limit) && echo "$size" 2>/dev/null >$limit; then exec /usr/libexec/kube-proxy "$@"; fi
sed 's/maxPerCore: .*/maxPerCore: 0/' /var/lib/kube-proxy/config.conf >/tmp/config.conf
exec /usr/libexec/kube-proxy "$@" --config=/tmp/config.conf
