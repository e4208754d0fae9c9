# Generated from src/api by `make crds`.
apiVersion: apiextensions.k8s.io/v1
kind: CustomResourceDefinition
metadata:
  labels:
    cluster.x-k8s.io/v1beta1: v1beta1
    cluster.x-k8s.io/v1beta2: v1beta1
    clusterctl.cluster.x-k8s.io/move: ""
  name: byomaintenances.infrastructure.cluster.x-k8s.io
spec:
  group: infrastructure.cluster.x-k8s.io
  names:
    categories:
    - cluster-api
    kind: ByoMaintenance
    listKind: ByoMaintenanceList
    plural: byomaintenances
    singular: byomaintenance
  scope: Namespaced
  versions:
  - additionalPrinterColumns:
    - jsonPath: .spec.action
      name: Action
      type: string
    - jsonPath: .status.phase
      name: Phase
      type: string
    - jsonPath: .status.done
      name: Done
      type: integer
    - jsonPath: .status.running
      name: Running
      type: integer
    - jsonPath: .status.waiting
      name: Waiting
      type: integer
    - jsonPath: .status.skipped
      name: Skipped
      type: integer
    - jsonPath: .metadata.creationTimestamp
      name: Age
      type: date
    - jsonPath: .status.conditions[?(@.type=="Ready")].message
      name: Message
      type: string
    name: v1beta1
    schema:
      openAPIV3Schema:
        description: >-
          A rolling job on the hosts of its namespace, free or claimed. It takes one
          control-plane node of a cluster at a time, and stops at the first failure. Deleting
          it puts its nodes back in service.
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
            description: What is done, on which hosts, and when.
            properties:
              action:
                description: >-
                  Reboot drains a node first, unless it is its cluster's only one. UpgradeAgent
                  disturbs no node. RenewCertificates restarts a control plane's static pods.
                enum:
                - Reboot
                - UpgradeAgent
                - RenewCertificates
                type: string
              agent:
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
              hosts:
                description: The names of the hosts.
                items:
                  type: string
                type: array
              ifRequired:
                description: >-
                  Skips a host that reports no need for a reboot, or whose certificates last for
                  over 60 days.
                type: boolean
              maxUnavailable:
                description: "How many of the hosts may be worked on at once: a number, or a percentage that is rounded down but gives at least 1. By default 1. For Reboot, nodes among them that are offline count too."
                x-kubernetes-int-or-string: true
              paused:
                description: No further host is started, and a drain is given up.
                type: boolean
              retry:
                description: Raise this number to go on after a failure. The host that failed is tried again.
                format: int32
                type: integer
              selector:
                description: Selects the hosts by their labels; {} selects all. Give this or hosts.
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
              standing:
                description: >-
                  The job never ends, and acts on a host whenever that is required. For
                  UpgradeAgent it is required while the host has another version than agent.version.
                type: boolean
              timeoutSeconds:
                description: >-
                  How long a host may take, from the end of its drain until its node is healthy.
                  By default 3600.
                format: int32
                minimum: 1
                type: integer
              window:
                description: >-
                  When work on a host may start. Work that has started is finished, but a drain
                  is given up.
                properties:
                  days:
                    description: The days on which it opens, such as Saturday. By default every day.
                    items:
                      enum:
                      - Monday
                      - Tuesday
                      - Wednesday
                      - Thursday
                      - Friday
                      - Saturday
                      - Sunday
                      type: string
                    type: array
                  end:
                    description: When it closes. A time that is not after start is on the next day.
                    type: string
                  start:
                    description: When it opens, such as "22:00".
                    type: string
                  timeZone:
                    description: A name from the time zone database, such as Europe/Berlin. By default UTC.
                    type: string
                required:
                - start
                - end
                type: object
            required:
            - action
            type: object
          status:
            description: The observed state of the ByoMaintenance.
            properties:
              conditions:
                description: >-
                  Ready is True once nothing is left to do. Otherwise it says what the job is
                  doing or waiting for.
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
              done:
                default: 0
                description: How many hosts are done. For a standing job, how many need nothing.
                format: int32
                type: integer
              hosts:
                description: Up to 500 of the hosts, those that need attention first.
                items:
                  properties:
                    message:
                      description: What it is doing, or why it waits, was skipped or failed.
                      type: string
                    name:
                      description: The name of the ByoHost.
                      type: string
                    state:
                      description: Failed, Running, Unable, Waiting, Done or NotRequired.
                      type: string
                  required:
                  - name
                  - state
                  type: object
                type: array
              phase:
                description: Running, Waiting, Paused, Failed, Succeeded, or for a standing job Idle.
                type: string
              running:
                default: 0
                description: How many are being worked on.
                format: int32
                type: integer
              skipped:
                default: 0
                description: How many do not need the action, or cannot carry it out.
                format: int32
                type: integer
              waiting:
                default: 0
                description: How many wait for their turn.
                format: int32
                type: integer
            type: object
        type: object
    served: true
    storage: true
    subresources:
      status: {}
