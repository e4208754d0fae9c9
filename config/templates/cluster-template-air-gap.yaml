# Generated from config/templates/source by `make templates`.
# A kubeadm cluster with kube-vip, whose hosts get all files and images from your own servers.
# It uses Cluster API's v1beta2 kinds.
#
# clusterctl takes a variable's default from its first mention, so these lines let the variables be unset. A selector is
# KEY=VALUE,KEY=VALUE: it becomes a list of pairs to merge into matchLabels, with each value tagged as text.
#   ${HOST_SELECTOR:=""} ${CONTROL_PLANE_HOST_SELECTOR:=""} ${WORKER_HOST_SELECTOR:=""}
#   ${INSTALLER_MIRROR_SECRET:=""} ${REGISTRY_SECRET:=""}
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
  controlPlaneRef:
    apiGroup: controlplane.cluster.x-k8s.io
    kind: KubeadmControlPlane
    name: "${CLUSTER_NAME}-control-plane"
  infrastructureRef:
    apiGroup: infrastructure.cluster.x-k8s.io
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
  upgradeStrategy: ${UPGRADE_STRATEGY:=Replace}
---
apiVersion: infrastructure.cluster.x-k8s.io/v1beta1
kind: K8sInstallerConfigTemplate
metadata:
  name: "${CLUSTER_NAME}"
spec:
  template:
    spec:
      # A directory that `byohctl mirror` filled.
      mirror: "${INSTALLER_MIRROR}"
      # A secretRef, if INSTALLER_MIRROR_SECRET is set.
      ${INSTALLER_MIRROR_SECRET/${INSTALLER_MIRROR_SECRET:=-}/secretRef:}
        ${INSTALLER_MIRROR_SECRET/${INSTALLER_MIRROR_SECRET:=-}/name: !!str }${INSTALLER_MIRROR_SECRET}
      # Every image is asked of this one server, whichever registry its name has.
      registries:
        - name: _default
          url: "${REGISTRY_URL:=https://${IMAGE_REPOSITORY%%/*}}"
          # A secretRef, if REGISTRY_SECRET is set.
          ${REGISTRY_SECRET/${REGISTRY_SECRET:=-}/secretRef:}
            ${REGISTRY_SECRET/${REGISTRY_SECRET:=-}/name: !!str }${REGISTRY_SECRET}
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
apiVersion: controlplane.cluster.x-k8s.io/v1beta2
kind: KubeadmControlPlane
metadata:
  name: "${CLUSTER_NAME}-control-plane"
spec:
  replicas: ${CONTROL_PLANE_MACHINE_COUNT}
  version: "${KUBERNETES_VERSION}"
  machineTemplate:
    spec:
      infrastructureRef:
        apiGroup: infrastructure.cluster.x-k8s.io
        kind: ByoMachineTemplate
        name: "${CLUSTER_NAME}-control-plane"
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
  kubeadmConfigSpec:
    clusterConfiguration:
      imageRepository: "${IMAGE_REPOSITORY}"
      controllerManager:
        extraArgs:
          # Up to Kubernetes 1.35 kubeadm has this directory made, and its default is under /usr, which may be read-only.
          - name: flex-volume-plugin-dir
            value: /var/lib/kubelet/volumeplugins
    # Keep these two alike: an upgrade in place turns the first node's initConfiguration into the joinConfiguration.
    initConfiguration:
      nodeRegistration:
        criSocket: "${CRI_SOCKET:=unix:///var/run/containerd/containerd.sock}"
        ignorePreflightErrors:
          - DirAvailable--etc-kubernetes-manifests
    joinConfiguration:
      nodeRegistration:
        criSocket: "${CRI_SOCKET:=unix:///var/run/containerd/containerd.sock}"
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
                image: "${KUBE_VIP_IMAGE:=${IMAGE_REPOSITORY}/kube-vip:v1.2.3}"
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
---
apiVersion: infrastructure.cluster.x-k8s.io/v1beta1
kind: ByoMachineTemplate
metadata:
  name: "${CLUSTER_NAME}-md-0"
spec:
  template:
    spec:
      selector:
        matchLabels:
          <<: [<<: [${WORKER_HOST_SELECTOR//=/: !!str }], <<: [${HOST_SELECTOR//=/: !!str }]]
      installerRef:
        apiVersion: infrastructure.cluster.x-k8s.io/v1beta1
        kind: K8sInstallerConfigTemplate
        name: "${CLUSTER_NAME}"
---
apiVersion: bootstrap.cluster.x-k8s.io/v1beta2
kind: KubeadmConfigTemplate
metadata:
  name: "${CLUSTER_NAME}-md-0"
spec:
  template:
    spec:
      joinConfiguration:
        nodeRegistration:
          criSocket: "${CRI_SOCKET:=unix:///var/run/containerd/containerd.sock}"
---
apiVersion: cluster.x-k8s.io/v1beta2
kind: MachineDeployment
metadata:
  name: "${CLUSTER_NAME}-md-0"
spec:
  clusterName: "${CLUSTER_NAME}"
  replicas: ${WORKER_MACHINE_COUNT}
  rollout:
    strategy:
      # The limits that go with each upgradeStrategy. The next line chooses.
      <<: [rollingUpdate: &Replace {maxSurge: 1, maxUnavailable: 0}, rollingUpdate: &InPlace {maxSurge: 0, maxUnavailable: 1}]
      rollingUpdate: *${UPGRADE_STRATEGY:=Replace}
      type: RollingUpdate
  selector:
    matchLabels: {}
  template:
    spec:
      clusterName: "${CLUSTER_NAME}"
      version: "${KUBERNETES_VERSION}"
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
      bootstrap:
        configRef:
          apiGroup: bootstrap.cluster.x-k8s.io
          kind: KubeadmConfigTemplate
          name: "${CLUSTER_NAME}-md-0"
      infrastructureRef:
        apiGroup: infrastructure.cluster.x-k8s.io
        kind: ByoMachineTemplate
        name: "${CLUSTER_NAME}-md-0"
