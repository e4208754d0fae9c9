# Generated from src/api by `make crds`.
apiVersion: apiextensions.k8s.io/v1
kind: CustomResourceDefinition
metadata:
  labels:
    cluster.x-k8s.io/v1beta1: v1beta1
    cluster.x-k8s.io/v1beta2: v1beta1
  name: byomachinetemplates.infrastructure.cluster.x-k8s.io
spec:
  group: infrastructure.cluster.x-k8s.io
  names:
    categories:
    - cluster-api
    kind: ByoMachineTemplate
    listKind: ByoMachineTemplateList
    plural: byomachinetemplates
    singular: byomachinetemplate
  scope: Namespaced
  versions:
  - additionalPrinterColumns:
    - jsonPath: .metadata.creationTimestamp
      name: Age
      type: date
    name: v1beta1
    schema:
      openAPIV3Schema:
        description: A template from which Cluster API makes ByoMachines.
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
            description: The template from which objects are made.
            properties:
              template:
                description: What each object made from this template starts with.
                properties:
                  metadata:
                    description: Labels and annotations for each object.
                    properties:
                      annotations:
                        additionalProperties:
                          type: string
                        description: Annotations for each object.
                        type: object
                      labels:
                        additionalProperties:
                          type: string
                        description: Labels for each object.
                        type: object
                    type: object
                  spec:
                    description: The spec of each object.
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
                required:
                - spec
                type: object
            required:
            - template
            type: object
          status:
            description: >-
              What a node made from this template will have, for the cluster autoscaler to
              scale from zero.
            properties:
              capacity:
                description: >-
                  The minimum of each resource among the hosts that match the template, or its
                  minResources if none does.
                properties:
                  amd.com/gpu:
                    description: GPUs of AMD.
                    type: string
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
                  nvidia.com/gpu:
                    description: GPUs of NVIDIA.
                    type: string
                type: object
              nodeInfo:
                description: The node's platform.
                properties:
                  architecture:
                    description: >-
                      The processor architecture, unless the hosts that match the template differ in
                      it.
                    type: string
                  operatingSystem:
                    description: "The operating system: linux."
                    type: string
                type: object
            type: object
        type: object
    served: true
    storage: true
    subresources:
      status: {}
