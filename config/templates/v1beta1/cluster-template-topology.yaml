# Generated from config/templates/source by `make templates`.
# A cluster of the ClusterClass "byoh", which clusterctl adds from clusterclass-byoh.yaml if the namespace lacks it.
#
# clusterctl takes a variable's default from its first mention, so this line lets the variables be unset.
#   ${HOST_SELECTOR:=""} ${CONTROL_PLANE_HOST_SELECTOR:=""} ${WORKER_HOST_SELECTOR:=""} ${INSTALLER_MIRROR:=""}
#   ${UPGRADE_STRATEGY:=""}
apiVersion: infrastructure.cluster.x-k8s.io/v1beta1
kind: K8sInstallerConfigTemplate
metadata:
  name: "${CLUSTER_NAME}"
spec:
  template:
    # Registries and pinned versions go here.
    spec: {}
---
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
  topology:
    class: byoh
    version: "${KUBERNETES_VERSION}"
    controlPlane:
      replicas: ${CONTROL_PLANE_MACHINE_COUNT}
      # Cluster API's 10 s to delete a Node run out while the address moves to another machine, and it would stay for good.
      nodeDrainTimeout: ${NODE_DRAIN_TIMEOUT:=10m}
      nodeVolumeDetachTimeout: ${NODE_VOLUME_DETACH_TIMEOUT:=5m}
      nodeDeletionTimeout: ${NODE_DELETION_TIMEOUT:=5m}
    workers:
      machineDeployments:
        - class: worker
          name: md-0
          replicas: ${WORKER_MACHINE_COUNT}
          strategy:
            # The limits that go with each upgradeStrategy. The next line chooses.
            <<: [rollingUpdate: &Replace {maxSurge: 1, maxUnavailable: 0}, rollingUpdate: &InPlace {maxSurge: 0, maxUnavailable: 1}]
            rollingUpdate: *${UPGRADE_STRATEGY:=Replace}
            type: RollingUpdate
          nodeDrainTimeout: ${NODE_DRAIN_TIMEOUT:=10m}
          nodeVolumeDetachTimeout: ${NODE_VOLUME_DETACH_TIMEOUT:=5m}
    variables:
      - name: endpointHost
        value: "${CONTROL_PLANE_ENDPOINT_IP}"
      - name: endpointPort
        value: ${CONTROL_PLANE_ENDPOINT_PORT:=6443}
      - name: kubeVip
        value: ${KUBE_VIP:=true}
      - name: kubeVipImage
        value: "${KUBE_VIP_IMAGE:=ghcr.io/kube-vip/kube-vip:v1.2.3}"
      - name: hostSelector
        value: "${HOST_SELECTOR}"
      - name: controlPlaneHostSelector
        value: "${CONTROL_PLANE_HOST_SELECTOR}"
      - name: workerHostSelector
        value: "${WORKER_HOST_SELECTOR}"
      - name: mirror
        value: "${INSTALLER_MIRROR}"
      - name: installerTemplate
        value: "${CLUSTER_NAME}"
      - name: imageRepository
        value: "${IMAGE_REPOSITORY:=registry.k8s.io}"
      # Only if UPGRADE_STRATEGY is set, since a class that an earlier release has put in the namespace lacks the variable.
      ${UPGRADE_STRATEGY/${UPGRADE_STRATEGY:=-}/- name: upgradeStrategy}
        ${UPGRADE_STRATEGY/${UPGRADE_STRATEGY:=-}/value: }${UPGRADE_STRATEGY}
