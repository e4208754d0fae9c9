# Generated from config/templates/source by `make templates`.
# A kubeadm cluster of three hosts that are all control plane and all take pods, with kube-vip.
# It uses Cluster API's v1beta1 kinds.
#
# clusterctl takes a variable's default from its first mention, so these lines let the variables be unset. A selector is
# KEY=VALUE,KEY=VALUE: it becomes a list of pairs to merge into matchLabels, with each value tagged as text.
#   ${HOST_SELECTOR:=""} ${CONTROL_PLANE_HOST_SELECTOR:=""}
#   ${INSTALLER_MIRROR:=""}
apiVersion: cluster.x-k8s.io/v1beta1
kind: Cluster
metadata:
  name: "${CLUSTER_NAME}"
spec:
  clusterNetwork:
    pods:
      cidrBlocks:
        - "${POD_CIDR:=192.168.0.0/16}"
    services:
      cidrBlocks:
        - "${SERVICE_CIDR:=10.128.0.0/12}"
    serviceDomain: cluster.local
  controlPlaneRef:
    apiVersion: controlplane.cluster.x-k8s.io/v1beta1
    kind: KubeadmControlPlane
    name: "${CLUSTER_NAME}-control-plane"
  infrastructureRef:
    apiVersion: infrastructure.cluster.x-k8s.io/v1beta1
    kind: ByoCluster
    name: "${CLUSTER_NAME}"
---
apiVersion: infrastructure.cluster.x-k8s.io/v1beta1
kind: ByoCluster
metadata:
  name: "${CLUSTER_NAME}"
spec:
  controlPlaneEndpoint:
    host: "${CONTROL_PLANE_ENDPOINT_IP}"
    port: 6443
  upgradeStrategy: ${UPGRADE_STRATEGY:=InPlace}
---
apiVersion: infrastructure.cluster.x-k8s.io/v1beta1
kind: K8sInstallerConfigTemplate
metadata:
  name: "${CLUSTER_NAME}"
spec:
  template:
    spec:
      # A directory that `byohctl mirror` filled. Without one, hosts download the official releases.
      mirror: "${INSTALLER_MIRROR}"
---
apiVersion: infrastructure.cluster.x-k8s.io/v1beta1
kind: ByoMachineTemplate
metadata:
  name: "${CLUSTER_NAME}-control-plane"
spec:
  template:
    spec:
      selector:
        matchLabels:
          <<: [<<: [${CONTROL_PLANE_HOST_SELECTOR//=/: !!str }], <<: [${HOST_SELECTOR//=/: !!str }]]
      installerRef:
        apiVersion: infrastructure.cluster.x-k8s.io/v1beta1
        kind: K8sInstallerConfigTemplate
        name: "${CLUSTER_NAME}"
---
apiVersion: controlplane.cluster.x-k8s.io/v1beta1
kind: KubeadmControlPlane
metadata:
  name: "${CLUSTER_NAME}-control-plane"
spec:
  replicas: 3
  # There is no fourth host.
  rolloutStrategy:
    rollingUpdate:
      maxSurge: 0
  version: "${KUBERNETES_VERSION}"
  machineTemplate:
    infrastructureRef:
      apiVersion: infrastructure.cluster.x-k8s.io/v1beta1
      kind: ByoMachineTemplate
      name: "${CLUSTER_NAME}-control-plane"
    # Cluster API's 10 s to delete a Node run out while the address moves to another machine, and it would stay for good.
    nodeDrainTimeout: ${NODE_DRAIN_TIMEOUT:=10m}
    nodeVolumeDetachTimeout: ${NODE_VOLUME_DETACH_TIMEOUT:=5m}
    nodeDeletionTimeout: ${NODE_DELETION_TIMEOUT:=5m}
  kubeadmConfigSpec:
    clusterConfiguration:
      imageRepository: "${IMAGE_REPOSITORY:=registry.k8s.io}"
      controllerManager:
        extraArgs:
          # Up to Kubernetes 1.35 kubeadm has this directory made, and its default is under /usr, which may be read-only.
          flex-volume-plugin-dir: /var/lib/kubelet/volumeplugins
    # Keep these two alike: an upgrade in place turns the first node's initConfiguration into the joinConfiguration.
    initConfiguration:
      nodeRegistration:
        criSocket: "${CRI_SOCKET:=unix:///var/run/containerd/containerd.sock}"
        # Pods may run on the control plane.
        taints: []
        ignorePreflightErrors:
          - DirAvailable--etc-kubernetes-manifests
    joinConfiguration:
      nodeRegistration:
        criSocket: "${CRI_SOCKET:=unix:///var/run/containerd/containerd.sock}"
        # Pods may run on the control plane.
        taints: []
        ignorePreflightErrors:
          - DirAvailable--etc-kubernetes-manifests
    preKubeadmCommands:
      # From Kubernetes 1.29 on, admin.conf has no rights until `kubeadm init` has reached the address that kube-vip is to
      # hold. So the first node, the only one with a kubeadm.yaml, gives kube-vip super-admin.conf.
      - >-
        if [ -f /run/kubeadm/kubeadm.yaml ] && ! grep -q '^kubernetesVersion: v1\.2[0-8]\.' /run/kubeadm/kubeadm.yaml; then
        sed -i 's|path: /etc/kubernetes/admin.conf|path: /etc/kubernetes/super-admin.conf|' /etc/kubernetes/manifests/kube-vip.yaml;
        fi
    files:
      # kube-vip calls its own host's API server by this name. Early kubelets of 1.29 ignore a static pod's hostAliases.
      - path: /etc/kube-vip.hosts
        owner: root:root
        permissions: "0644"
        content: |
          127.0.0.1 localhost kubernetes
      - path: /etc/kubernetes/manifests/kube-vip.yaml
        owner: root:root
        permissions: "0600"
        content: |
          apiVersion: v1
          kind: Pod
          metadata:
            name: kube-vip
            namespace: kube-system
          spec:
            hostNetwork: true
            priorityClassName: system-node-critical
            containers:
              - name: kube-vip
                image: "${KUBE_VIP_IMAGE:=ghcr.io/kube-vip/kube-vip:v1.2.3}"
                args: [manager]
                env:
                  - {name: address, value: "${CONTROL_PLANE_ENDPOINT_IP}"}
                  - {name: port, value: "6443"}
                  - {name: vip_interface, value: "{{ .DefaultNetworkInterfaceName }}"}
                  - {name: vip_arp, value: "true"}
                  - {name: cp_enable, value: "true"}
                  - {name: cp_namespace, value: kube-system}
                  - {name: vip_leaderelection, value: "true"}
                  - {name: vip_leaseduration, value: "15"}
                  - {name: vip_renewdeadline, value: "10"}
                  - {name: vip_retryperiod, value: "2"}
                securityContext:
                  capabilities:
                    add: [NET_ADMIN, NET_RAW]
                volumeMounts:
                  - name: kubeconfig
                    mountPath: /etc/kubernetes/admin.conf
                    readOnly: true
                  - name: hosts
                    mountPath: /etc/hosts
                    readOnly: true
            volumes:
              - name: kubeconfig
                hostPath:
                  path: /etc/kubernetes/admin.conf
                  type: File
              - name: hosts
                hostPath:
                  path: /etc/kube-vip.hosts
                  type: File
