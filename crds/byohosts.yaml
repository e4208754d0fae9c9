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
    - jsonPath: .status.boot.kernelVersion
      name: Kernel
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
              etcdSnapshots:
                description: >-
                  The etcdSnapshots of the ByoCluster whose control plane the host is in. Written
                  by the manager.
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
                      The spec.claim.id whose node it is for. The operation is removed with that
                      claim.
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
                  reboot:
                    description: >-
                      Runs /etc/byoh/pre-reboot, if the host has it, and reboots the host. It drains
                      nothing.
                    properties:
                      clearsRequirement:
                        description: The operation fails if the host still needs a reboot afterwards.
                        type: boolean
                      hookTimeoutSeconds:
                        description: How long that executable may run. By default for ever.
                        format: int32
                        minimum: 0
                        type: integer
                    type: object
                  requestedAt:
                    description: When it was requested.
                    format: date-time
                    type: string
                  requestedBy:
                    description: "What has asked for it, unless that is an upgrade in place: byohctl, prepareSpareHosts, or ByoMaintenance and a name."
                    type: string
                  restoreEtcd:
                    description: One host's part in one step of `byohctl etcd restore`.
                    properties:
                      etcdutlImage:
                        description: "For Unpack: an image with /usr/local/bin/etcdutl. By default the node's image of etcd."
                        type: string
                      memberAddresses:
                        description: "For Join: the IP addresses of the host whose member has started."
                        items:
                          type: string
                        type: array
                      snapshot:
                        description: "For Unpack: the snapshot's path."
                        type: string
                      step:
                        description: >-
                          Unpack makes a data directory from the snapshot, and disturbs nothing. Stop
                          stops the control plane. Start starts it with that data, as etcd's only member. Join
                          starts it with no data, as a new member.
                        enum:
                        - Unpack
                        - Stop
                        - Start
                        - Join
                        type: string
                    required:
                    - step
                    type: object
                  retries:
                    description: How many requests for the same work have failed before this one.
                    format: int32
                    minimum: 0
                    type: integer
                  snapshotEtcd:
                    description: Saves a snapshot of the node's etcd member.
                    properties:
                      directory:
                        description: As in the ByoCluster's etcdSnapshots.
                        type: string
                    type: object
                  type:
                    description: >-
                      Its parameters, if it has any, are in the field of the same name.
                      RenewCertificates renews those of a control plane. Purge removes what is left on a free host,
                      and ends its agent.
                    enum:
                    - Prepare
                    - UpgradeNode
                    - Reboot
                    - UpgradeAgent
                    - RenewCertificates
                    - SnapshotEtcd
                    - RestoreEtcd
                    - Purge
                    type: string
                  upgradeAgent:
                    description: >-
                      The new agent. A host goes back to its old one unless the new one reaches the
                      management cluster.
                    properties:
                      sha256:
                        additionalProperties:
                          type: string
                        description: The binary's SHA-256 for each architecture, such as amd64.
                        type: object
                      trialSeconds:
                        description: How long the new agent has to reach the management cluster. By default 120.
                        format: int32
                        minimum: 1
                        type: integer
                      url:
                        description: >-
                          The binary's URL, or its path on the hosts. {arch} stands for the host's
                          architecture.
                        type: string
                      version:
                        description: >-
                          Its version, such as v0.7.0. Hosts that have it are skipped, and a binary of
                          another is refused.
                        type: string
                    required:
                    - url
                    - sha256
                    type: object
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
              query:
                description: A question to the host's agent. Written by byohctl, which removes it again.
                properties:
                  etcdSnapshots:
                    description: Asks for a list of the cluster's snapshots of etcd.
                    properties:
                      directory:
                        description: A directory to look in, besides the agent's own.
                        type: string
                    type: object
                  id:
                    description: A random ID.
                    pattern: ^[a-z0-9]{6,64}$
                    type: string
                  logs:
                    description: Asks for the end of a log.
                    properties:
                      lines:
                        description: How many lines at most.
                        format: int32
                        maximum: 20000
                        minimum: 1
                        type: integer
                      unit:
                        description: agent, kubelet, containerd or bootstrap.
                        type: string
                    required:
                    - unit
                    - lines
                    type: object
                  publicKey:
                    description: The X25519 key to which the answer is encrypted, in base64.
                    type: string
                required:
                - id
                - publicKey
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
                    description: "What the agent can do that v0.6.0's could not: ConfirmOldNode, Queries, ResetCommands, ServiceAccountTokens, SkipInstallation."
                    items:
                      type: string
                    maxItems: 64
                    type: array
                  etcdSnapshots:
                    description: How the host's scheduled snapshots of etcd are going.
                    properties:
                      failure:
                        description: Why the last attempt failed, if it did.
                        type: string
                      lastSuccess:
                        description: When the last one was saved.
                        format: date-time
                        type: string
                    type: object
                  forbiddenOperations:
                    description: >-
                      The types that the host's owner has ruled out, with the agent's
                      --forbid-operations.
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
                  preparedVersions:
                    description: "While the host is free: the Kubernetes versions whose files are in its cache."
                    items:
                      maxLength: 64
                      type: string
                    maxItems: 16
                    type: array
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
                  tokenSecret:
                    description: "With --host-credentials service-account: the Secret of the token that the agent uses. The manager deletes the one before it."
                    type: string
                type: object
                x-kubernetes-map-type: atomic
              agentVersion:
                description: The agent's version.
                type: string
              answer:
                description: >-
                  The agent's answer to spec.query. It is removed with the query, or after a
                  minute.
                properties:
                  data:
                    default: ""
                    description: The answer, compressed and encrypted, in base64.
                    type: string
                  failure:
                    default: ""
                    description: Why there is none.
                    type: string
                  id:
                    default: ""
                    description: The query's ID.
                    type: string
                type: object
              boot:
                description: The host's running kernel.
                properties:
                  id:
                    description: The kernel's boot ID, which is new after each boot.
                    type: string
                  kernelVersion:
                    description: As `uname -r` gives it.
                    type: string
                  rebootRequired:
                    description: Why the host needs a reboot. Absent if it needs none.
                    type: string
                  time:
                    description: When the host booted, by its own clock.
                    format: date-time
                    type: string
                type: object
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
                  spec.operation, and EtcdSnapshotSucceeded about spec.etcdSnapshots.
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
              hardware:
                description: >-
                  What the host is made of, as sysfs shows it. What the firmware does not tell is
                  left out.
                properties:
                  cpuModel:
                    description: The name of the first processor.
                    type: string
                  disks:
                    description: The fixed disks. Volumes that are attached over the network are left out.
                    items:
                      properties:
                        kind:
                          description: >-
                            NVMe, SSD, HDD or Virtual. A RAID controller's volume is what the controller
                            says it is.
                          type: string
                        model:
                          description: Its model.
                          type: string
                        name:
                          description: The kernel's name, such as nvme0n1.
                          type: string
                        serialNumber:
                          description: Its serial number.
                          type: string
                        sizeBytes:
                          description: Its size.
                          format: int64
                          type: integer
                      type: object
                    maxItems: 256
                    type: array
                  gpus:
                    description: The GPUs of NVIDIA, AMD and Intel, integrated ones too.
                    items:
                      properties:
                        address:
                          description: Its PCI address.
                          type: string
                        pciID:
                          description: "Its PCI vendor and device, as `lspci -nn` shows them: 10de:20b5."
                          type: string
                        vendor:
                          description: NVIDIA, AMD or Intel.
                          type: string
                      type: object
                    maxItems: 256
                    type: array
                  model:
                    description: The system's product name.
                    type: string
                  nics:
                    description: The network cards.
                    items:
                      properties:
                        name:
                          description: The interface's name.
                          type: string
                        speedMbps:
                          description: The speed of its link, in Mbit/s, while it has one.
                          format: int32
                          type: integer
                      type: object
                    maxItems: 256
                    type: array
                  serialNumber:
                    description: The system's serial number.
                    type: string
                  vendor:
                    description: The system's manufacturer.
                    type: string
                type: object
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
              nodeCertificatesExpireAt:
                description: "On a control plane: when the first of the certificates that kubeadm has issued for it expires."
                format: date-time
                type: string
              phase:
                description: "A summary of the host's state: Pending, Available, Provisioning, Provisioned, Failed, Releasing, Quarantined or Orphaned."
                type: string
            type: object
        type: object
    served: true
    storage: true
    subresources:
      status: {}
