# Generated from config/templates/source by `make templates`.
# The class of the flavor "topology". Many clusters share it, so it takes none of clusterctl's variables.
apiVersion: cluster.x-k8s.io/v1beta2
kind: ClusterClass
metadata:
  name: byoh
spec:
  infrastructure:
    templateRef:
      apiVersion: infrastructure.cluster.x-k8s.io/v1beta1
      kind: ByoClusterTemplate
      name: byoh
  controlPlane:
    templateRef:
      apiVersion: controlplane.cluster.x-k8s.io/v1beta2
      kind: KubeadmControlPlaneTemplate
      name: byoh-control-plane
    machineInfrastructure:
      templateRef:
        apiVersion: infrastructure.cluster.x-k8s.io/v1beta1
        kind: ByoMachineTemplate
        name: byoh-control-plane
    # Cluster API's 10 s to delete a Node run out while the address moves to another machine, and it would stay for good.
    deletion:
      nodeDrainTimeoutSeconds: 600
      nodeVolumeDetachTimeoutSeconds: 300
      nodeDeletionTimeoutSeconds: 300
  workers:
    machineDeployments:
      - class: worker
        deletion:
          nodeDrainTimeoutSeconds: 600
          nodeVolumeDetachTimeoutSeconds: 300
        bootstrap:
          templateRef:
            apiVersion: bootstrap.cluster.x-k8s.io/v1beta2
            kind: KubeadmConfigTemplate
            name: byoh-worker
        infrastructure:
          templateRef:
            apiVersion: infrastructure.cluster.x-k8s.io/v1beta1
            kind: ByoMachineTemplate
            name: byoh-worker
  variables:
    - name: endpointHost
      required: true
      schema:
        openAPIV3Schema:
          description: The control plane's virtual IP, or without kube-vip its load balancer.
          type: string
          minLength: 1
    - name: endpointPort
      required: false
      schema:
        openAPIV3Schema:
          description: The load balancer's port. With kube-vip it is always 6443.
          type: integer
          default: 6443
          minimum: 1
          maximum: 65535
    - name: kubeVip
      required: false
      schema:
        openAPIV3Schema:
          description: Whether kube-vip holds the endpoint's address.
          type: boolean
          default: true
    - name: kubeVipImage
      required: false
      schema:
        openAPIV3Schema:
          description: The image of kube-vip.
          type: string
          default: ghcr.io/kube-vip/kube-vip:v1.2.3
    - name: hostSelector
      required: false
      schema:
        openAPIV3Schema:
          description: The labels, as KEY=VALUE,KEY=VALUE, that all hosts must have. Any host fits if it is empty.
          type: string
          default: ""
          pattern: &label '^([-A-Za-z0-9_./]+=[-A-Za-z0-9_.]*(, *|$))*$'
    - name: controlPlaneHostSelector
      required: false
      schema:
        openAPIV3Schema:
          description: Further labels for the control plane's hosts.
          type: string
          default: ""
          pattern: *label
    - name: workerHostSelector
      required: false
      schema:
        openAPIV3Schema:
          description: Further labels for the workers' hosts. Each MachineDeployment can override them.
          type: string
          default: ""
          pattern: *label
    - name: mirror
      required: false
      schema:
        openAPIV3Schema:
          description: The URL or path of a directory that `byohctl mirror` filled. Empty means the official releases.
          type: string
          default: ""
    # A class can patch no installer's template, so this variable names one.
    - name: installerTemplate
      required: true
      schema:
        openAPIV3Schema:
          description: The K8sInstallerConfigTemplate that has the registries and the pinned versions.
          type: string
          minLength: 1
    - name: imageRepository
      required: false
      schema:
        openAPIV3Schema:
          description: Where Kubernetes' own images come from.
          type: string
          default: registry.k8s.io
    - name: upgradeStrategy
      required: false
      schema:
        openAPIV3Schema:
          description: Whether an upgrade replaces each node, or upgrades it in place.
          type: string
          enum: [Replace, InPlace]
          default: Replace
  patches:
    - name: upgrade-strategy
      definitions:
        - selector:
            apiVersion: infrastructure.cluster.x-k8s.io/v1beta1
            kind: ByoClusterTemplate
            matchResources:
              infrastructureCluster: true
          jsonPatches:
            - op: add
              path: /spec/template/spec/upgradeStrategy
              valueFrom:
                variable: upgradeStrategy
    - name: endpoint
      definitions:
        - selector:
            apiVersion: infrastructure.cluster.x-k8s.io/v1beta1
            kind: ByoClusterTemplate
            matchResources:
              infrastructureCluster: true
          jsonPatches:
            - op: add
              path: /spec/template/spec/controlPlaneEndpoint
              valueFrom:
                template: |
                  host: {{ quote .endpointHost }}
                  port: {{ if .kubeVip }}6443{{ else }}{{ .endpointPort }}{{ end }}
    - name: mirror
      enabledIf: "{{ if .mirror }}true{{ end }}"
      definitions:
        - selector:
            apiVersion: infrastructure.cluster.x-k8s.io/v1beta1
            kind: ByoClusterTemplate
            matchResources:
              infrastructureCluster: true
          jsonPatches:
            - op: add
              path: /spec/template/spec/installerMirror
              valueFrom:
                variable: mirror
    - name: hosts
      definitions:
        - selector:
            apiVersion: infrastructure.cluster.x-k8s.io/v1beta1
            kind: ByoMachineTemplate
            matchResources:
              controlPlane: true
          jsonPatches:
            - op: add
              path: /spec/template/spec/selector
              valueFrom:
                template: |
                  matchLabels:
                    {{- range compact (splitList "," (nospace (print .hostSelector "," .controlPlaneHostSelector))) }}
                    {{ splitList "=" . | first | quote }}: {{ splitList "=" . | last | quote }}
                    {{- else }} {}
                    {{- end }}
        - selector:
            apiVersion: infrastructure.cluster.x-k8s.io/v1beta1
            kind: ByoMachineTemplate
            matchResources:
              machineDeploymentClass:
                names: [worker]
          jsonPatches:
            - op: add
              path: /spec/template/spec/selector
              valueFrom:
                template: |
                  matchLabels:
                    {{- range compact (splitList "," (nospace (print .hostSelector "," .workerHostSelector))) }}
                    {{ splitList "=" . | first | quote }}: {{ splitList "=" . | last | quote }}
                    {{- else }} {}
                    {{- end }}
    - name: installer
      definitions:
        - selector:
            apiVersion: infrastructure.cluster.x-k8s.io/v1beta1
            kind: ByoMachineTemplate
            matchResources:
              controlPlane: true
              machineDeploymentClass:
                names: [worker]
          jsonPatches:
            - op: add
              path: /spec/template/spec/installerRef
              valueFrom:
                template: |
                  apiVersion: infrastructure.cluster.x-k8s.io/v1beta1
                  kind: K8sInstallerConfigTemplate
                  name: {{ quote .installerTemplate }}
    - name: images
      definitions:
        - selector:
            apiVersion: controlplane.cluster.x-k8s.io/v1beta2
            kind: KubeadmControlPlaneTemplate
            matchResources:
              controlPlane: true
          jsonPatches:
            - op: add
              path: /spec/template/spec/kubeadmConfigSpec/clusterConfiguration/imageRepository
              valueFrom:
                variable: imageRepository
    # These two are the same as in the default flavor, which explains them.
    - name: read-only-usr
      definitions:
        - selector:
            apiVersion: controlplane.cluster.x-k8s.io/v1beta2
            kind: KubeadmControlPlaneTemplate
            matchResources:
              controlPlane: true
          jsonPatches:
            - op: add
              path: /spec/template/spec/kubeadmConfigSpec/clusterConfiguration/controllerManager
              value:
                extraArgs:
                  - name: flex-volume-plugin-dir
                    value: /var/lib/kubelet/volumeplugins
    - name: kube-vip
      enabledIf: "{{ .kubeVip }}"
      definitions:
        - selector:
            apiVersion: controlplane.cluster.x-k8s.io/v1beta2
            kind: KubeadmControlPlaneTemplate
            matchResources:
              controlPlane: true
          jsonPatches:
            - op: add
              path: /spec/template/spec/kubeadmConfigSpec/preKubeadmCommands
              value:
                # From Kubernetes 1.29 on, the first node's kube-vip needs super-admin.conf to take the address.
                - >-
                  if [ -f /run/kubeadm/kubeadm.yaml ] && ! grep -q '^kubernetesVersion: v1\.2[0-8]\.' /run/kubeadm/kubeadm.yaml; then
                  sed -i 's|path: /etc/kubernetes/admin.conf|path: /etc/kubernetes/super-admin.conf|' /etc/kubernetes/manifests/kube-vip.yaml;
                  fi
            - op: add
              path: /spec/template/spec/kubeadmConfigSpec/files
              valueFrom:
                template: |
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
                            image: {{ quote .kubeVipImage }}
                            args: [manager]
                            env:
                              - {name: address, value: {{ quote .endpointHost }}}
                              - {name: port, value: "6443"}
                              - {name: vip_interface, value: "{{ `{{ .DefaultNetworkInterfaceName }}` }}"}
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
kind: ByoClusterTemplate
metadata:
  name: byoh
spec:
  template:
    spec: {}
---
apiVersion: controlplane.cluster.x-k8s.io/v1beta2
kind: KubeadmControlPlaneTemplate
metadata:
  name: byoh-control-plane
spec:
  template:
    spec:
      kubeadmConfigSpec:
        clusterConfiguration:
          imageRepository: registry.k8s.io
        initConfiguration:
          nodeRegistration:
            criSocket: unix:///var/run/containerd/containerd.sock
            ignorePreflightErrors:
              - DirAvailable--etc-kubernetes-manifests
        joinConfiguration:
          nodeRegistration:
            criSocket: unix:///var/run/containerd/containerd.sock
            ignorePreflightErrors:
              - DirAvailable--etc-kubernetes-manifests
---
apiVersion: infrastructure.cluster.x-k8s.io/v1beta1
kind: ByoMachineTemplate
metadata:
  name: byoh-control-plane
spec:
  template:
    spec: {}
---
apiVersion: infrastructure.cluster.x-k8s.io/v1beta1
kind: ByoMachineTemplate
metadata:
  name: byoh-worker
spec:
  template:
    spec: {}
---
apiVersion: bootstrap.cluster.x-k8s.io/v1beta2
kind: KubeadmConfigTemplate
metadata:
  name: byoh-worker
spec:
  template:
    spec:
      joinConfiguration:
        nodeRegistration:
          criSocket: unix:///var/run/containerd/containerd.sock
