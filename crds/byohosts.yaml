# Generated from src/api by `make crds`.
apiVersion: apiextensions.k8s.io/v1
kind: CustomResourceDefinition
metadata:
  labels:
    cluster.x-k8s.io/v1beta1: v1beta1
    cluster.x-k8s.io/v1beta2: v1beta1
    clusterctl.cluster.x-k8s.io/move: ""
  name: byohosts.infrastructure.cluster.x-k8s.io
spec:
  group: infrastructure.cluster.x-k8s.io
  names:
    categories:
    - cluster-api
    kind: ByoHost
    listKind: ByoHostList
    plural: byohosts
    shortNames:
    - byoh
    singular: byohost
  scope: Namespaced
  versions:
  - additionalPrinterColumns:
    - jsonPath: .status.phase
      name: Phase
      type: string
    - jsonPath: .status.conditions[?(@.type=="Online")].status
      name: Online
      type: string
    - jsonPath: .status.conditions[?(@.type=="Cordoned")].status
      name: Cordoned
      type: string
    - jsonPath: .spec.claim.cluster
      name: Cluster
      type: string
    - jsonPath: .spec.claim.machine
      name: Machine
      type: string
    - jsonPath: .status.conditions[?(@.type=="Ready")].reason
      name: Reason
      type: string
    - jsonPath: .status.hostinfo.osname
      name: OSName
      type: string
    - jsonPath: .status.hostinfo.osimage
      name: OSImage
      type: string
    - jsonPath: .status.hostinfo.architecture
      name: Arch
      type: string
    - jsonPath: .status.capacity.cpu
      name: CPU
      priority: 1
      type: string
    - jsonPath: .status.capacity.memory
      name: Memory
      priority: 1
      type: string
    - jsonPath: .status.agentVersion
      name: Agent
      priority: 1
      type: string
    - jsonPath: .metadata.creationTimestamp
      name: Age
      type: date
    - jsonPath: .status.conditions[?(@.type=="Ready")].message
      name: Message
      priority: 1
      type: string
    name: v1beta1
    schema:
      openAPIV3Schema:
        description: >-
          A Linux host that can become a Kubernetes node. Its name is the full hostname
          in lower case.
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
            description: The desired state of the host.
            properties:
              bootstrapSecret:
                description: >-
                  The Secret with the claim's bootstrap data, until kubeadm has succeeded.
                  Written by the manager.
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
              claim:
                description: The machine that holds this host. Written by the manager.
                properties:
                  bootstrapped:
                    description: True once kubeadm has succeeded. From then on only a release resets the host.
                    type: boolean
                  bundleRegistry:
                    description: The ByoCluster's bundleLookupBaseRegistry.
                    type: string
                  byoMachine:
                    description: The name of the ByoMachine.
                    pattern: ^[a-z0-9][-a-z0-9.]{0,252}$
                    type: string
                  cluster:
                    description: The name of its Cluster.
                    pattern: ^[a-z0-9][-a-z0-9.]{0,252}$
                    type: string
                  clusterCIDRs:
                    description: >-
                      The pod and Service ranges in the Cluster's spec.clusterNetwork. Traffic to
                      them bypasses the host's proxy.
                    items:
                      type: string
                    type: array
                  commandFailurePolicy:
                    description: The ByoMachine's commandFailurePolicy.
                    enum:
                    - Stop
                    - Continue
                    type: string
                  endpoint:
                    description: The host name or address of the cluster's control plane.
                    type: string
                  id:
                    description: A random ID that is unique to this claim.
                    pattern: ^[a-z0-9]{6,64}$
                    type: string
                  kubernetesVersion:
                    description: >-
                      The Kubernetes version that the node has. It follows the Machine's once an
                      upgrade in place has succeeded.
                    type: string
                  machine:
                    description: The name of its Machine.
                    pattern: ^[a-z0-9][-a-z0-9.]{0,252}$
                    type: string
                  machineNamespace:
                    description: >-
                      The namespace of the machine, in a claim that v0.5.0 made across namespaces. No
                      new claim has one.
                    pattern: ^[a-z0-9][-a-z0-9]{0,62}$
                    type: string
                  observedResets:
                    description: >-
                      The last status.agent.carries.resets after which the manager has removed the
                      host's Node. The agent does not try the bootstrap again until the two are equal.
                    format: int32
                    minimum: 0
                    type: integer
                  oldNode:
                    description: >-
                      The name and a digest of one version of a Node that seems to be left from an
                      earlier bootstrap. The manager deletes that version once
                      status.agent.carries.oldNode has the same value.
                    type: string
                  release:
                    description: Asks the agent to reset the host and undo this claim.
                    properties:
                      requestedAt:
                        description: When the release was requested. A new time makes the agent try again at once.
                        format: date-time
                        type: string
                      skipUninstall:
                        description: Skips the installer's uninstall script, for one that can never succeed.
                        type: boolean
                    required:
                    - requestedAt
                    type: object
                  resetCommands:
                    description: The ByoMachine's resetCommands.
                    items:
                      type: string
                    type: array
                  serviceDomain:
                    description: >-
                      The Cluster's spec.clusterNetwork.serviceDomain. Traffic to names in it
                      bypasses the host's proxy.
                    type: string
                  skipInstallation:
                    description: The ByoMachine's skipInstallation.
                    type: boolean
                required:
                - id
                - byoMachine
                - machine
                - cluster
                type: object
              identity:
                description: >-
                  The key with which the host's agent authenticates. Written by the manager when
                  the agent enrolls.
                properties:
                  keyFingerprint:
                    description: >-
                      The SHA-256 of the agent's public key (its DER SubjectPublicKeyInfo), in
                      hexadecimal.
                    pattern: ^[0-9a-f]{64}$
                    type: string
                  legacy:
                    description: >-
                      True while the host has v0.5.0's agent, the user `byoh:host:<name>`, whose key
                      is not known.
                    type: boolean
                  legacyInstalls:
                    description: True once that agent is known to run without --skip-installation.
                    type: boolean
                type: object
              installationSecret:
                description: >-
                  The Secret with an installer's scripts, until kubeadm has succeeded. Written by
                  the manager.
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
              operation:
                description: >-
                  What the agent is to do besides the claim. Written by the manager, or by
                  byohctl.
                properties:
                  claimID:
                    description: >-
                      The spec.claim.id whose node the manager is upgrading. The operation is removed
                      with that claim.
                    type: string
                  id:
                    description: A random ID. The agent never carries out the same one twice.
                    pattern: ^[a-z0-9]{6,64}$
                    type: string
                  planSecret:
                    description: >-
                      The Secret with the installation plan, which the host may read until it is
                      done. Written by the manager.
                    type: string
                  prepare:
                    description: >-
                      Downloads and verifies a Kubernetes version. A node also pulls its images.
                      Nothing that runs is disturbed.
                    properties:
                      installerTemplate:
                        description: >-
                          The K8sInstallerConfigTemplate that says where the files come from. By default
                          that is the one in the installerRef of the host's machine, and for a free host
                          the official releases.
                        type: string
                      kubernetesVersion:
                        description: Such as v1.34.3.
                        type: string
                      mirror:
                        description: >-
                          The mirror, if that config names no source. By default the installerMirror of
                          the host's ByoCluster.
                        type: string
                    required:
                    - kubernetesVersion
                    type: object
                  requestedAt:
                    description: When it was requested.
                    format: date-time
                    type: string
                  retries:
                    description: How many requests for the same work have failed before this one.
                    format: int32
                    minimum: 0
                    type: integer
                  type:
                    description: Prepare or UpgradeNode. Its parameters are in the field of the same name.
                    enum:
                    - Prepare
                    - UpgradeNode
                    type: string
                  upgradeNode:
                    description: Upgrades the host's node with kubeadm, changes its kubelet's flags, or both.
                    properties:
                      ignorePreflightErrors:
                        description: kubeadm's --ignore-preflight-errors.
                        items:
                          type: string
                        type: array
                      kubeletArgs:
                        description: Flags to give the kubelet, in place of any of the same names.
                        items:
                          description: A flag of the kubelet.
                          properties:
                            name:
                              description: Its name, without dashes in front.
                              type: string
                            value:
                              default: ""
                              description: Its value.
                              type: string
                          required:
                          - name
                          type: object
                        type: array
                      kubernetesVersion:
                        description: The new version. Without one, the node keeps its binaries.
                        type: string
                      patchesDirectory:
                        description: kubeadm's --patches.
                        type: string
                      removedKubeletArgs:
                        description: The names of flags to take away from the kubelet.
                        items:
                          type: string
                        type: array
                    type: object
                required:
                - id
                - type
                - requestedAt
                type: object
              uninstallationScript:
                description: >-
                  The uninstall script, as a v0.5.0 agent stored it. Later agents keep it on the
                  host.
                type: string
              unschedulable:
                description: "Cordons the host: no new machine claims it. A machine that holds it keeps it."
                type: boolean
            type: object
          status:
            description: >-
              The observed state of the host. All of it can be rebuilt from specs and from
              the host's disk.
            properties:
              agent:
                description: >-
                  The agent's progress with the claim, its flags, and the facts for the preflight
                  checks.
                properties:
                  carries:
                    description: >-
                      The claim that is recorded in the agent's journal on the host, if any, and its
                      progress.
                    properties:
                      byoMachine:
                        description: The name of the ByoMachine.
                        pattern: ^[a-z0-9][-a-z0-9.]{0,252}$
                        type: string
                      cluster:
                        description: The name of its Cluster.
                        pattern: ^[a-z0-9][-a-z0-9.]{0,252}$
                        type: string
                      failure:
                        description: The last failure, until a retry succeeds.
                        properties:
                          message:
                            description: The cause and what to do about it.
                            type: string
                          reason:
                            description: The cause, as one CamelCase word.
                            type: string
                        required:
                        - reason
                        - message
                        type: object
                      id:
                        description: A random ID that is unique to this claim.
                        pattern: ^[a-z0-9]{6,64}$
                        type: string
                      machine:
                        description: The name of its Machine.
                        pattern: ^[a-z0-9][-a-z0-9.]{0,252}$
                        type: string
                      oldNode:
                        description: >-
                          A copy of spec.claim.oldNode, by which the agent confirms that the host was no
                          node after it had seen that value.
                        type: string
                      resets:
                        description: How often the host was reset after a bootstrap of this claim had failed.
                        format: int32
                        type: integer
                      stage:
                        description: >-
                          The stage that the agent has reached. Finishing means that kubeadm has
                          succeeded and commands remain.
                        enum:
                        - Accepted
                        - Installing
                        - Installed
                        - Bootstrapping
                        - Finishing
                        - Provisioned
                        - Releasing
                        type: string
                      step:
                        description: The step that is running, once it has taken three seconds.
                        type: string
                    required:
                    - id
                    - byoMachine
                    - machine
                    - cluster
                    - stage
                    type: object
                  declaredFeatures:
                    description: "What the agent can do that v0.6.0's could not: ConfirmOldNode, ResetCommands, SkipInstallation."
                    items:
                      type: string
                    maxItems: 64
                    type: array
                  handover:
                    description: "During a move: the Secret with the target management cluster's bootstrap kubeconfig, once the agent has stored it."
                    properties:
                      failure:
                        description: Why the agent cannot reach the target management cluster with it.
                        type: string
                      name:
                        default: ""
                        description: The name of the Secret.
                        type: string
                    type: object
                  instance:
                    description: >-
                      A digest of the host's boot ID and MAC addresses. Two hosts that share a key
                      overwrite each other's.
                    type: string
                  labels:
                    additionalProperties:
                      type: string
                    description: >-
                      The agent's --label flags. The manager copies them to the host's labels, never
                      over an operator's.
                    maxProperties: 64
                    type: object
                  machineID:
                    description: The content of /etc/machine-id, by which a Node with another name is recognized.
                    type: string
                  nodeIPs:
                    description: >-
                      The addresses that the agent picked for the node, when they are not simply the
                      default route's.
                    items:
                      type: string
                    type: array
                  obstacle:
                    description: Why the agent cannot accept a claim.
                    properties:
                      message:
                        description: The cause and what to do about it.
                        type: string
                      reason:
                        description: The cause, as one CamelCase word.
                        type: string
                    required:
                    - reason
                    - message
                    type: object
                  operation:
                    description: The progress of spec.operation, or else of the last operation.
                    properties:
                      id:
                        description: The operation's ID.
                        type: string
                      message:
                        description: The step that is running, what was done, or why it failed.
                        type: string
                      partial:
                        description: >-
                          True if a failed UpgradeNode has left components of the control plane at the
                          new version.
                        type: boolean
                      phase:
                        description: Running, Succeeded or Failed.
                        enum:
                        - Running
                        - Succeeded
                        - Failed
                        type: string
                    required:
                    - id
                    - phase
                    type: object
                  preflight:
                    description: The facts from which the condition PreflightPassed is derived.
                    properties:
                      cgroups:
                        description: "The cgroup version: v1, v2, or empty if none is mounted."
                        type: string
                      closedPorts:
                        description: The TCP ports of Kubernetes that the host's firewall closes to every other host.
                        items:
                          format: int32
                          type: integer
                        type: array
                      etcdData:
                        description: Whether /var/lib/etcd holds an etcd member's data.
                        type: boolean
                      fullCache:
                        description: Whether the directory for the installer's downloads is short of free space.
                        type: boolean
                      fullFolders:
                        description: The directories for images and pods that are short of free space.
                        items:
                          type: string
                        type: array
                      ignored:
                        description: The checks that the agent's --ignore-preflight turns into warnings.
                        items:
                          type: string
                        type: array
                      kernel:
                        description: The kernel's release.
                        type: string
                      missingControllers:
                        description: The cgroup controllers that the kubelet needs and the host lacks.
                        items:
                          type: string
                        type: array
                      missingModules:
                        description: >-
                          The kernel modules that a node needs, and that are neither loaded nor found by
                          modprobe.
                        items:
                          type: string
                        type: array
                      missingTools:
                        description: >-
                          The binaries that some Kubernetes version needs and that are not on the agent's
                          PATH.
                        items:
                          type: string
                        type: array
                      networkFault:
                        description: >-
                          Why the host has no address for a node, or not the one that the agent's flags
                          name.
                        type: string
                      portsInUse:
                        description: The TCP ports of Kubernetes on which something else listens.
                        items:
                          format: int32
                          type: integer
                        type: array
                      rebootRequired:
                        description: >-
                          What an earlier cluster has left in the running kernel, which only a reboot
                          removes.
                        items:
                          type: string
                        type: array
                      selinuxEnforcing:
                        description: Whether SELinux is enforcing.
                        type: boolean
                      stateDirFault:
                        description: Why the agent cannot write to its --state-dir.
                        type: string
                      swap:
                        description: Whether swap is on.
                        type: boolean
                      systemd:
                        default: false
                        description: Whether systemd runs the host, and systemctl is there.
                        type: boolean
                      undelegatedControllers:
                        description: >-
                          Whether the host's top cgroup cannot enable those controllers for its children,
                          as in some containers.
                        type: boolean
                      unrestoredFiles:
                        description: >-
                          The directory with the earlier content of files that a release could not put
                          back, if there are any.
                        type: string
                    type: object
                  released:
                    description: The ID of the last claim whose release the agent has completed.
                    type: string
                  skipInstallation:
                    description: Whether the agent runs with --skip-installation.
                    type: boolean
                  supportedOperations:
                    description: The types of spec.operation that the agent can carry out.
                    items:
                      type: string
                    maxItems: 64
                    type: array
                type: object
                x-kubernetes-map-type: atomic
              agentVersion:
                description: The agent's version.
                type: string
              capacity:
                description: The host's processors, memory and disk.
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
              conditions:
                description: >-
                  Ready says what the host is waiting for, or what failed. Online, Cordoned and
                  PreflightPassed are independent of the phase. OperationSucceeded is about
                  spec.operation.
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
              machineRef:
                description: The ByoMachine that holds the host, derived from spec.claim.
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
              network:
                description: The host's network interfaces.
                items:
                  description: A network interface.
                  properties:
                    connected:
                      description: Whether it is up.
                      type: boolean
                    ipAddrs:
                      description: Its addresses, in CIDR form.
                      items:
                        type: string
                      type: array
                    isDefault:
                      description: Whether the default route goes through it.
                      type: boolean
                    macAddr:
                      description: Its hardware address, or empty.
                      type: string
                    networkInterfaceName:
                      description: The interface's name.
                      type: string
                  required:
                  - macAddr
                  type: object
                type: array
              phase:
                description: "A summary of the host's state: Pending, Available, Provisioning, Provisioned, Failed, Releasing, Quarantined or Orphaned."
                type: string
            type: object
        type: object
    served: true
    storage: true
    subresources:
      status: {}
