#!/bin/bash
# Stands in for kubeadm: the same files, the same refusals and a Ready Node, but no kubelet. /lab belongs to the test.
set -euo pipefail
echo "$*" >>/lab/kubeadm-calls
subcommand=${1:-}
arguments=("$@")
config=/dev/null
name=
while (($#)); do
    case $1 in
    --config) config=$2 ;;
    --config=*) config=${1#*=} ;;
    --node-name) name=$2 ;;
    --node-name=*) name=${1#*=} ;;
    esac
    shift
done

fail() {
    printf '%s\n' "$@" >&2
    exit 1
}

hook() {
    [[ ! -f /lab/hooks/$1-$subcommand ]] || bash "/lab/hooks/$1-$subcommand" "${arguments[@]}"
}

workload() {
    /opt/lab/kubectl --kubeconfig /lab/workload.kubeconfig --request-timeout=30s "$@"
}

node_name() {
    [[ $name ]] || name=$(awk '
        /^[^ ]/ { inside = /^nodeRegistration:/; indent = 0; next }
        inside && !indent { indent = match($0, /[^ ]/) }
        inside && $1 == "name:" && match($0, /[^ ]/) == indent { gsub(/["\047]/, "", $2); print $2; exit }' "$config")
    [[ $name ]] || name=$(</proc/sys/kernel/hostname)
    name=${name,,}
}

preflight() {
    local file check errors=()
    [[ -r $config ]] || fail "error: unable to read config from \"$config\""
    [[ -f /lab/workload.kubeconfig ]] || fail "the stand-in kubeadm has no cluster: call StandInHost::set_workload_cluster"
    echo "[preflight] Running pre-flight checks"
    for file; do
        check=FileAvailable--etc-kubernetes-${file//\//-}
        if [[ -e /etc/kubernetes/$file ]] && ! grep -qiF -e "$check" "$config" - <<<"${arguments[*]}"; then
            errors+=("	[ERROR $check]: /etc/kubernetes/$file already exists")
        fi
    done
    ((${#errors[@]} == 0)) || fail "error execution phase preflight: [preflight] Some fatal errors occurred:" "${errors[@]}"
    mkdir -p /etc/kubernetes/{manifests,pki} /var/lib/kubelet
    [[ -e /etc/kubernetes/pki/ca.crt ]] || echo "stand-in" >/etc/kubernetes/pki/ca.crt
}

write_control_plane() {
    local component
    install -m 600 /lab/workload.kubeconfig /etc/kubernetes/admin.conf
    mkdir -p /var/lib/etcd/member
    for component in kube-apiserver kube-controller-manager kube-scheduler etcd; do
        echo "kind: Pod" >"/etc/kubernetes/manifests/$component.yaml"
    done
}

register() {
    local answer address now labels=
    node_name
    install -m 600 /lab/workload.kubeconfig /etc/kubernetes/bootstrap-kubelet.conf
    if answer=$(workload get --raw "/api/v1/nodes/$name" 2>&1); then
        fail "error execution phase kubelet-start: a Node with name \"$name\" and status \"Ready\" already exists in the cluster. You must delete the existing Node or change the name of this new joining Node"
    fi
    [[ $answer == *NotFound* ]] || fail "error execution phase preflight: couldn't validate the identity of the API Server: $answer"
    cp -p /etc/kubernetes/bootstrap-kubelet.conf /etc/kubernetes/kubelet.conf
    echo "kind: KubeletConfiguration" >/var/lib/kubelet/config.yaml
    echo "KUBELET_KUBEADM_ARGS=\"--hostname-override=$name\"" >/var/lib/kubelet/kubeadm-flags.env
    rm -f /run/stopped-units/kubelet
    [[ ! -d /var/lib/etcd/member ]] || labels=', "node-role.kubernetes.io/control-plane": ""'
    address=$(ip -4 -o address show eth0 | awk -F '[ /]+' '{ print $4; exit }')
    now=$(date -u +%FT%TZ)
    workload create --raw /api/v1/nodes -f - >/dev/null <<JSON
{"apiVersion": "v1", "kind": "Node",
 "metadata": {"name": "$name", "labels": {"kubernetes.io/os": "linux"$labels}},
 "status": {
  "addresses": [{"type": "InternalIP", "address": "$address"}, {"type": "Hostname", "address": "$name"}],
  "conditions": [{"type": "Ready", "status": "True", "reason": "KubeletReady", "lastHeartbeatTime": "$now", "lastTransitionTime": "$now"},
   {"type": "MemoryPressure", "status": "False"}, {"type": "DiskPressure", "status": "False"}, {"type": "PIDPressure", "status": "False"}],
  "nodeInfo": {"machineID": "$(</etc/machine-id)", "bootID": "$(</proc/sys/kernel/random/boot_id)",
   "kubeletVersion": "$(</lab/kubernetes-version)", "operatingSystem": "linux"}}}
JSON
    rm /etc/kubernetes/bootstrap-kubelet.conf
}

hook before
case $subcommand in
init)
    preflight kubelet.conf manifests/{kube-apiserver,kube-controller-manager,kube-scheduler,etcd}.yaml
    write_control_plane
    register
    echo "Your Kubernetes control-plane has initialized successfully!"
    ;;
join)
    if grep -qs '^controlPlane:' "$config"; then
        preflight kubelet.conf bootstrap-kubelet.conf
        write_control_plane
    else
        preflight kubelet.conf bootstrap-kubelet.conf pki/ca.crt
    fi
    register
    echo "This node has joined the cluster"
    ;;
reset)
    [[ " ${arguments[*]} " =~ \ (-f|--force)\  ]] || fail "error execution phase preflight: aborted reset operation"
    mkdir -p /run/stopped-units && touch /run/stopped-units/kubelet
    echo "[reset] Deleting contents of directories: [/etc/kubernetes/manifests /var/lib/kubelet /etc/kubernetes/pki]"
    rm -rf /etc/kubernetes/{manifests,pki}/* /var/lib/{kubelet,etcd}/* \
        /etc/kubernetes/{admin,super-admin,kubelet,bootstrap-kubelet,controller-manager,scheduler}.conf
    ;;
version) cat /lab/kubernetes-version ;;
*) fail "the stand-in kubeadm knows init, join, reset and version, not \"$subcommand\"" ;;
esac
hook after
