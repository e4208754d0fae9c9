# Generated from src/api by `make crds`.
apiVersion: apiextensions.k8s.io/v1
kind: CustomResourceDefinition
metadata:
  labels:
    cluster.x-k8s.io/v1beta1: v1beta1
    cluster.x-k8s.io/v1beta2: v1beta1
  name: byoclusters.infrastructure.cluster.x-k8s.io
spec:
  group: infrastructure.cluster.x-k8s.io
  names:
    categories:
    - cluster-api
    kind: ByoCluster
    listKind: ByoClusterList
    plural: byoclusters
    shortNames:
    - byoc
    singular: byocluster
  scope: Namespaced
  versions:
  - additionalPrinterColumns:
    - jsonPath: .metadata.labels.cluster\.x-k8s\.io/cluster-name
      name: Cluster
      type: string
    - jsonPath: .spec.controlPlaneEndpoint.host
      name: Endpoint
      type: string
    - jsonPath: .status.conditions[?(@.type=="Paused")].status
      name: Paused
      type: string
    - jsonPath: .status.conditions[?(@.type=="Ready")].status
      name: Ready
      type: string
    - jsonPath: .status.conditions[?(@.type=="Ready")].reason
      name: Reason
      type: string
    - jsonPath: .metadata.creationTimestamp
      name: Age
      type: date
    - jsonPath: .status.conditions[?(@.type=="Ready")].message
      name: Message
      type: string
    name: v1beta1
    schema:
      openAPIV3Schema:
        description: "The infrastructure of a Cluster API Cluster: the endpoint of its control plane."
        properties:
          apiVersion:
            description: The API group and version of this object.
            type: string
          kind:
            description: The kind of this object.
            type: string
          metadata:
            type: object
          spec:
            description: The cluster's control-plane endpoint and failure domains.
            properties:
              allowEndpointHostReplacement:
                description: >-
                  Lets Cluster API replace the control-plane machine whose host has the endpoint
                  as its own address. The cluster is unreachable from then on, until you move that
                  address or name to another of its hosts.
                type: boolean
              allowNetworkOverlap:
                description: >-
                  Lets the cluster take hosts whose own subnets overlap the pod or Service ranges
                  in the Cluster's spec.clusterNetwork. Such a host can lose its network once the
                  network plugin starts.
                type: boolean
              allowSharedEndpoint:
                description: >-
                  Lets the cluster start although another has the same endpoint, as behind a load
                  balancer that tells them apart. On one network, the new cluster would take the
                  address from the other.
                type: boolean
              bundleLookupBaseRegistry:
                description: Copied to an annotation of each claimed host, for third-party installers.
                type: string
              controlPlaneEndpoint:
                description: "The endpoint of the control plane: a virtual IP, a load balancer, or the only control-plane host."
                properties:
                  host:
                    description: A host name or an IP address.
                    type: string
                  port:
                    description: The port; 0 or none means 6443.
                    format: int32
                    maximum: 65535
                    minimum: 0
                    type: integer
                type: object
              controlPlaneFailureDomains:
                description: "Restricts the control plane to these failure domains: each of its Machines waits for a host in its own spec.failureDomain. By default the control plane is spread over all domains that have free hosts."
                items:
                  pattern: ^[A-Za-z0-9]([-A-Za-z0-9_.]{0,61}[A-Za-z0-9])?$
                  type: string
                maxItems: 100
                type: array
              endpointOnHost:
                description: >-
                  Says that the endpoint is the address of the only control-plane host. The first
                  control-plane machine then takes no other host.
                type: boolean
              etcdSnapshots:
                description: >-
                  Where and how often each control-plane host saves a snapshot of etcd. The
                  agents keep to it by themselves, also while the management cluster is out of reach.
                properties:
                  directory:
                    description: >-
                      A directory that exists on the hosts, such as a mounted share. By default the
                      snapshots are in the agent's state directory, and are removed when the host is
                      released.
                    pattern: ^/
                    type: string
                  interval:
                    description: >-
                      The time between two snapshots, such as 6h. Without it, only `byohctl etcd
                      snapshot` takes any.
                    pattern: ^([0-9]{1,6}[smhd])+$
                    type: string
                  retention:
                    description: How many of its scheduled snapshots each host keeps. By default 5.
                    format: int32
                    maximum: 1000
                    minimum: 1
                    type: integer
                type: object
              failureDomainLabel:
                description: >-
                  The label of a host that names its failure domain. By default
                  topology.kubernetes.io/zone.
                pattern: >-
                  ^([a-z0-9]([-a-z0-9.]{0,251}[a-z0-9])?/)?[A-Za-z0-9]([-A-Za-z0-9_.]{0,61}[A-Za-z0-9])?$
                type: string
              installerMirror:
                description: >-
                  The default for spec.mirror in this cluster's K8sInstallerConfigs that set
                  neither mirror nor bundleRepo. A ClusterClass can patch this field, but not those.
                type: string
              prepareSpareHosts:
                description: >-
                  Has the free hosts that suit this cluster's ByoMachineTemplates download its
                  Kubernetes version, three at a time, so that a new Machine need not wait for that.
                type: boolean
              replacementNoticeSeconds:
                description: "Under InPlace: for how long the replacement of a machine is announced, when a change cannot be made in place. By default 600."
                format: int32
                minimum: 0
                type: integer
              upgradeStrategy:
                description: >-
                  Replace, the default, wipes each host in an upgrade and joins a new node.
                  InPlace upgrades the nodes where they are, and needs no spare host; run `byohctl
                  in-place enable` first.
                enum:
                - Replace
                - InPlace
                type: string
            type: object
          status:
            description: The observed state of the ByoCluster.
            properties:
              conditions:
                description: The conditions Ready and Paused. Ready says what the cluster is waiting for.
                items:
                  description: One aspect of an object's state.
                  properties:
                    lastTransitionTime:
                      description: When the status last changed.
                      format: date-time
                      type: string
                    message:
                      description: The cause and what to do about it.
                      type: string
                    observedGeneration:
                      description: The metadata.generation of the object from which this condition was derived.
                      format: int64
                      type: integer
                    reason:
                      description: The cause, as one CamelCase word.
                      type: string
                    severity:
                      description: "How much a False status matters: Info, Warning or Error."
                      type: string
                    status:
                      description: True, False or Unknown.
                      type: string
                    type:
                      description: The type of the condition, such as Ready.
                      type: string
                  required:
                  - type
                  - status
                  - lastTransitionTime
                  type: object
                type: array
              failureDomains:
                description: "The failure domains of the namespace's hosts: a map under contract v1beta1, a list under v1beta2."
                x-kubernetes-preserve-unknown-fields: true
              initialization:
                description: Progress that Cluster API reads under contract v1beta2.
                properties:
                  provisioned:
                    description: True once the infrastructure is provisioned.
                    type: boolean
                type: object
              ready:
                description: >-
                  True once the cluster can have machines. Cluster API reads this under contract
                  v1beta1.
                type: boolean
            type: object
        type: object
    served: true
    storage: true
    subresources:
      status: {}
