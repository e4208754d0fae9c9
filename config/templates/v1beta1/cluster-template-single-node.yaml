# Generated from config/templates/source by `make templates`.
# A kubeadm cluster of one host, reached at that host's own address.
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
  # The machine takes only the host with that address. Turn this off if the address is translated on its way there.
  endpointOnHost: ${ENDPOINT_ON_HOST:=true}
  upgradeStrategy: ${UPGRADE_STRATEGY:=Replace}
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
  replicas: 1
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
    joinConfiguration:
      nodeRegistration:
        criSocket: "${CRI_SOCKET:=unix:///var/run/containerd/containerd.sock}"
        # Pods may run on the control plane.
        taints: []
