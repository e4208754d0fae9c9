#!/bin/bash
# Stands in for systemctl. The kubelet counts as active while the host is a node and nobody has stopped it; no other unit does.
echo "$*" >>/lab/systemctl-calls
if [[ ${0##*/} == reboot || $* == *reboot ]]; then
    # Like the real one, it returns before the host goes down.
    touch /run/stopping
    setsid sh -c 'sleep 0.5; kill -HUP 1' &>/dev/null &
    exit
fi
[[ $1 != is-system-running || ! -e /run/stopping ]] || exec echo stopping
while [[ $* == "is-system-running --wait" && -e /lab/booting ]]; do sleep 0.1; done
words=()
for word; do [[ $word == -* ]] || words+=("${word%.service}"); done
mkdir -p /run/stopped-units
for unit in "${words[@]:1}"; do
    case ${words[0]} in
    stop) touch "/run/stopped-units/$unit" ;;
    start | restart) rm -f "/run/stopped-units/$unit" ;;
    is-active)
        if [[ $unit != kubelet || ! -e /etc/kubernetes/kubelet.conf || -e /run/stopped-units/$unit ]]; then
            echo inactive
            exit 3
        fi
        echo active
        ;;
    esac
done
