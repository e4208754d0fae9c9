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
apiVersion: cluster.x-k8s.io/v1beta2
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
    classRef:
      name: byoh
    version: "${KUBERNETES_VERSION}"
    controlPlane:
      replicas: ${CONTROL_PLANE_MACHINE_COUNT}
      # Cluster API's 10 s to delete a Node run out while the address moves to another machine, and it would stay for good.
      deletion:
        # Turns durations into seconds. For one that is not listed, write seconds, such as 4500s.
        <<:
          nodeDrainTimeoutSeconds:
            - &${NODE_DRAIN_TIMEOUT:=10m} ${NODE_DRAIN_TIMEOUT%s}
            - &${NODE_VOLUME_DETACH_TIMEOUT:=5m} ${NODE_VOLUME_DETACH_TIMEOUT%s}
            - &${NODE_DELETION_TIMEOUT:=5m} ${NODE_DELETION_TIMEOUT%s}
            - [&1m 60, &2m 120, &3m 180, &4m 240, &5m 300, &6m 360, &7m 420, &8m 480, &9m 540, &10m 600]
            - [&11m 660, &12m 720, &13m 780, &14m 840, &15m 900, &16m 960, &17m 1020, &18m 1080, &19m 1140, &20m 1200]
            - [&21m 1260, &22m 1320, &23m 1380, &24m 1440, &25m 1500, &26m 1560, &27m 1620, &28m 1680, &29m 1740, &30m 1800]
            - [&31m 1860, &32m 1920, &33m 1980, &34m 2040, &35m 2100, &36m 2160, &37m 2220, &38m 2280, &39m 2340, &40m 2400]
            - [&41m 2460, &42m 2520, &43m 2580, &44m 2640, &45m 2700, &46m 2760, &47m 2820, &48m 2880, &49m 2940, &50m 3000]
            - [&51m 3060, &52m 3120, &53m 3180, &54m 3240, &55m 3300, &56m 3360, &57m 3420, &58m 3480, &59m 3540, &60m 3600]
            - [&1h 3600, &2h 7200, &3h 10800, &4h 14400, &5h 18000, &6h 21600, &8h 28800, &12h 43200, &24h 86400, &48h 172800]
            - [&1m0s 60, &2m0s 120, &3m0s 180, &5m0s 300, &10m0s 600, &15m0s 900, &20m0s 1200, &30m0s 1800]
            - [&0m 0, &90m 5400, &120m 7200, &1m30s 90, &2m30s 150, &1h30m 5400, &1h0m0s 3600]
        nodeDrainTimeoutSeconds: *${NODE_DRAIN_TIMEOUT:=10m}
        nodeVolumeDetachTimeoutSeconds: *${NODE_VOLUME_DETACH_TIMEOUT:=5m}
        nodeDeletionTimeoutSeconds: *${NODE_DELETION_TIMEOUT:=5m}
    workers:
      machineDeployments:
        - class: worker
          name: md-0
          replicas: ${WORKER_MACHINE_COUNT}
          rollout:
            strategy:
              # The limits that go with each upgradeStrategy. The next line chooses.
              <<: [rollingUpdate: &Replace {maxSurge: 1, maxUnavailable: 0}, rollingUpdate: &InPlace {maxSurge: 0, maxUnavailable: 1}]
              rollingUpdate: *${UPGRADE_STRATEGY:=Replace}
              type: RollingUpdate
          deletion:
            # Turns durations into seconds. For one that is not listed, write seconds, such as 4500s.
            <<:
              nodeDrainTimeoutSeconds:
                - &${NODE_DRAIN_TIMEOUT:=10m} ${NODE_DRAIN_TIMEOUT%s}
                - &${NODE_VOLUME_DETACH_TIMEOUT:=5m} ${NODE_VOLUME_DETACH_TIMEOUT%s}
                - [&1m 60, &2m 120, &3m 180, &4m 240, &5m 300, &6m 360, &7m 420, &8m 480, &9m 540, &10m 600]
                - [&11m 660, &12m 720, &13m 780, &14m 840, &15m 900, &16m 960, &17m 1020, &18m 1080, &19m 1140, &20m 1200]
                - [&21m 1260, &22m 1320, &23m 1380, &24m 1440, &25m 1500, &26m 1560, &27m 1620, &28m 1680, &29m 1740, &30m 1800]
                - [&31m 1860, &32m 1920, &33m 1980, &34m 2040, &35m 2100, &36m 2160, &37m 2220, &38m 2280, &39m 2340, &40m 2400]
                - [&41m 2460, &42m 2520, &43m 2580, &44m 2640, &45m 2700, &46m 2760, &47m 2820, &48m 2880, &49m 2940, &50m 3000]
                - [&51m 3060, &52m 3120, &53m 3180, &54m 3240, &55m 3300, &56m 3360, &57m 3420, &58m 3480, &59m 3540, &60m 3600]
                - [&1h 3600, &2h 7200, &3h 10800, &4h 14400, &5h 18000, &6h 21600, &8h 28800, &12h 43200, &24h 86400, &48h 172800]
                - [&1m0s 60, &2m0s 120, &3m0s 180, &5m0s 300, &10m0s 600, &15m0s 900, &20m0s 1200, &30m0s 1800]
                - [&0m 0, &90m 5400, &120m 7200, &1m30s 90, &2m30s 150, &1h30m 5400, &1h0m0s 3600]
            nodeDrainTimeoutSeconds: *${NODE_DRAIN_TIMEOUT:=10m}
            nodeVolumeDetachTimeoutSeconds: *${NODE_VOLUME_DETACH_TIMEOUT:=5m}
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
