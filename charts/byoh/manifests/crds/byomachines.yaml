# Generated from src/api by `make crds`.
apiVersion: apiextensions.k8s.io/v1
kind: CustomResourceDefinition
metadata:
  labels:
    cluster.x-k8s.io/v1beta1: v1beta1
    cluster.x-k8s.io/v1beta2: v1beta1
  name: byomachines.infrastructure.cluster.x-k8s.io
spec:
  group: infrastructure.cluster.x-k8s.io
  names:
    categories:
    - cluster-api
    kind: ByoMachine
    listKind: ByoMachineList
    plural: byomachines
    shortNames:
    - byom
    singular: byomachine
  scope: Namespaced
  versions:
  - additionalPrinterColumns:
    - jsonPath: .metadata.labels.cluster\.x-k8s\.io/cluster-name
      name: Cluster
      type: string
    - jsonPath: .spec.pick.host
      name: Host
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
    - jsonPath: .status.upgrade.phase
      name: Upgrade
      type: string
    - jsonPath: .spec.providerID
      name: ProviderID
      priority: 1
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
        description: "The infrastructure of a Cluster API Machine: a claim on one ByoHost of its namespace."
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
            description: What the machine requires of its host, and which host is assigned to it.
            properties:
              architecture:
                description: The processor architecture that the host must have.
                enum:
                - amd64
                - arm64
                - ppc64le
                - s390x
                type: string
              commandFailurePolicy:
                description: >-
                  What the agent does when a command of the bootstrap data exits with an error.
                  Stop, the default, fails the bootstrap there. Continue goes on to the next
                  command, as cloud-init does; a failed kubeadm still stops it.
                enum:
                - Stop
                - Continue
                type: string
              hostReuse:
                description: >-
                  Prefer takes a free host that an earlier machine of the same control plane or
                  MachineDeployment used. Wait also waits for such a host while it is being released
                  or is offline.
                enum:
                - Prefer
                - Wait
                type: string
              hostReuseTimeoutSeconds:
                description: >-
                  How long after its creation a machine with hostReuse Wait accepts another host.
                  By default 300.
                format: int32
                minimum: 0
                type: integer
              installerRef:
                description: >-
                  The template of an installer's config. Without it or skipInstallation, only
                  hosts whose agent runs with --skip-installation fit.
                properties:
                  apiVersion:
                    description: The object's API group and version.
                    type: string
                  fieldPath:
                    description: Not used.
                    type: string
                  kind:
                    description: The object's kind.
                    type: string
                  name:
                    description: The object's name.
                    type: string
                  namespace:
                    description: The object's namespace. By default, that of the object which refers to it.
                    type: string
                  resourceVersion:
                    description: Not used.
                    type: string
                  uid:
                    description: The object's UID. Never read, since a move or a restore changes it.
                    type: string
                type: object
                x-kubernetes-map-type: atomic
              minResources:
                description: The minimum that the host's status.capacity must have.
                properties:
                  cpu:
                    description: Logical processors.
                    pattern: ^([0-9]+(\.[0-9]*)?|\.[0-9]+)([KMGTPE]i|[mkMGTPE]|[eE][+-]?[0-9]+)?$
                    x-kubernetes-int-or-string: true
                  ephemeral-storage:
                    description: The size of the file system that holds the kubelet's directory.
                    pattern: ^([0-9]+(\.[0-9]*)?|\.[0-9]+)([KMGTPE]i|[mkMGTPE]|[eE][+-]?[0-9]+)?$
                    x-kubernetes-int-or-string: true
                  memory:
                    description: "Memory, as the kernel counts it: a little less than what is fitted."
                    pattern: ^([0-9]+(\.[0-9]*)?|\.[0-9]+)([KMGTPE]i|[mkMGTPE]|[eE][+-]?[0-9]+)?$
                    x-kubernetes-int-or-string: true
                type: object
              nodeLabelsFromHost:
                description: The keys of the host's labels that are copied to its Node.
                items:
                  pattern: >-
                    ^([a-z0-9]([-a-z0-9.]{0,251}[a-z0-9])?/)?[A-Za-z0-9]([-A-Za-z0-9_.]{0,61}[A-Za-z0-9])?$
                  type: string
                maxItems: 64
                type: array
              pick:
                description: >-
                  The host that is assigned to this machine. Written by the manager, before it
                  claims the host.
                properties:
                  abandoned:
                    description: >-
                      True while the manager withdraws this assignment, because the host could not be
                      claimed.
                    type: boolean
                  claimID:
                    description: The spec.claim.id that this machine has, or is about to write, on the ByoHost.
                    pattern: ^[a-z0-9]{6,64}$
                    type: string
                  host:
                    description: The name of the ByoHost.
                    pattern: ^[a-z0-9][-a-z0-9.]{0,252}$
                    type: string
                  hostNamespace:
                    description: >-
                      The namespace of the ByoHost, for a claim that v0.5.0 made across namespaces.
                      Never set otherwise.
                    pattern: ^[a-z0-9][-a-z0-9]{0,62}$
                    type: string
                required:
                - host
                - claimID
                type: object
              providerID:
                description: "The ID that ties the Machine to its Node: `byoh://<host>/<6 characters>`. Written by the manager. A machine that has one never claims another host, so leave it out of templates."
                maxLength: 512
                type: string
              resetCommands:
                description: >-
                  Bash commands that remove the node, for a distribution that the agent does not
                  know. They run as root at the start of each reset, also after a bootstrap that
                  failed halfway, and the first that fails stops it.
                items:
                  maxLength: 10240
                  type: string
                maxItems: 100
                type: array
              selector:
                description: Selects hosts by their labels. By default any host matches.
                properties:
                  matchExpressions:
                    description: Further requirements.
                    items:
                      description: A requirement on one label.
                      properties:
                        key:
                          description: The label's key.
                          type: string
                        operator:
                          description: In, NotIn, Exists or DoesNotExist.
                          type: string
                        values:
                          description: The values for In and NotIn.
                          items:
                            type: string
                          type: array
                      required:
                      - key
                      - operator
                      type: object
                    type: array
                  matchLabels:
                    additionalProperties:
                      type: string
                    description: Labels that must have exactly these values.
                    type: object
                type: object
                x-kubernetes-map-type: atomic
              skipInstallation:
                description: >-
                  Installs nothing on the host, for bootstrap data that brings its own
                  Kubernetes, such as that of k3s, RKE2 or k0s. The host's agent then needs no
                  --skip-installation.
                type: boolean
            type: object
          status:
            description: The observed state of the ByoMachine.
            properties:
              addresses:
                description: The host's name and addresses.
                items:
                  description: A name or an address of the host.
                  properties:
                    address:
                      description: The name or the address.
                      type: string
                    type:
                      description: Hostname or InternalIP.
                      type: string
                  required:
                  - type
                  - address
                  type: object
                maxItems: 256
                type: array
              conditions:
                description: >-
                  The conditions Ready, BYOHostReady and Paused. Ready says what the machine is
                  waiting for, or what failed. MatchesTemplate is there only while the machine's
                  ByoMachineTemplate is edited in place or missing, and NodeUpToDate only during an
                  upgrade in place.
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
              failureDomain:
                description: The failure domain that the host is in.
                type: string
              hostinfo:
                description: The host's operating system and processor.
                properties:
                  architecture:
                    description: The processor architecture, such as amd64 or arm64.
                    type: string
                  osimage:
                    description: The distribution, as PRETTY_NAME in os-release gives it.
                    type: string
                  osname:
                    description: "The operating system: linux."
                    type: string
                type: object
              initialization:
                description: Progress that Cluster API reads under contract v1beta2.
                properties:
                  provisioned:
                    description: True once the infrastructure is provisioned.
                    type: boolean
                type: object
              nodeLabels:
                additionalProperties:
                  type: string
                description: The host's labels that were last copied to the Node.
                type: object
              ready:
                description: True once the host is a node. Cluster API reads this under contract v1beta1.
                type: boolean
              upgrade:
                description: >-
                  The progress of a change to the machine under the upgradeStrategy InPlace. The
                  condition NodeUpToDate explains it.
                properties:
                  kubernetesVersion:
                    description: The version that the node is to have.
                    type: string
                  ownerGeneration:
                    description: >-
                      The metadata.generation of the KubeadmControlPlane or MachineDeployment that
                      was judged.
                    format: int64
                    type: integer
                  phase:
                    description: >-
                      Preparing, Waiting, Prepared, Draining, Upgrading, Verifying or Completed.
                      Otherwise Blocked, Failed or Abandoned; or, for a change that cannot be made in
                      place, ReplacementAnnounced and then Replacing.
                    type: string
                  revision:
                    description: A digest of the version and the settings that the node is to have.
                    type: string
                  since:
                    description: When this phase began.
                    format: date-time
                    type: string
                required:
                - phase
                - since
                - kubernetesVersion
                - revision
                type: object
            type: object
        type: object
    served: true
    storage: true
    subresources:
      status: {}
