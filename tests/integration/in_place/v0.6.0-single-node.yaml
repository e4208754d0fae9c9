# Generated from config/templates/source by `make templates`.
# A kubeadm cluster of one host, reached at that host's own address.
# It uses Cluster API's v1beta1 kinds, which both old and new cores serve.
#
# clusterctl takes a variable's default from its first mention, so these lines let the variables be unset. A selector is
# one KEY=VALUE, which becomes a line of matchLabels with the value tagged as text. With none, `<<: {}` leaves a map.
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
---
apiVersion: infrastructure.cluster.x-k8s.io/v1beta1
kind: K8sInstallerConfigTemplate
metadata:
  name: "${CLUSTER_NAME}"
spec:
  template:
    spec:
      # A folder that `byohctl mirror` filled. Without one, hosts download the official releases.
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
          <<: {}
          ${HOST_SELECTOR//=/: !!str }
          ${CONTROL_PLANE_HOST_SELECTOR//=/: !!str }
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
    nodeDrainTimeout: ${NODE_DRAIN_TIMEOUT:=10m}
    nodeVolumeDetachTimeout: ${NODE_VOLUME_DETACH_TIMEOUT:=5m}
    # Cluster API's 10 s run out while the address moves to another machine, and the old Node would stay for good.
    nodeDeletionTimeout: ${NODE_DELETION_TIMEOUT:=5m}
  kubeadmConfigSpec:
    clusterConfiguration:
      imageRepository: "${IMAGE_REPOSITORY:=registry.k8s.io}"
    initConfiguration:
      nodeRegistration:
        criSocket: "${CRI_SOCKET:=unix:///var/run/containerd/containerd.sock}"
        # Pods may run on the control plane.
        taints: []
    joinConfiguration:
      nodeRegistration:
        criSocket: "${CRI_SOCKET:=unix:///var/run/containerd/containerd.sock}"
