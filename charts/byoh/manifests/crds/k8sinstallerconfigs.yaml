# Generated from src/api by `make crds`.
apiVersion: apiextensions.k8s.io/v1
kind: CustomResourceDefinition
metadata:
  labels:
    cluster.x-k8s.io/v1beta1: v1beta1
    cluster.x-k8s.io/v1beta2: v1beta1
  name: k8sinstallerconfigs.infrastructure.cluster.x-k8s.io
spec:
  group: infrastructure.cluster.x-k8s.io
  names:
    categories:
    - cluster-api
    kind: K8sInstallerConfig
    listKind: K8sInstallerConfigList
    plural: k8sinstallerconfigs
    singular: k8sinstallerconfig
  scope: Namespaced
  versions:
  - additionalPrinterColumns:
    - jsonPath: .metadata.labels.cluster\.x-k8s\.io/cluster-name
      name: Cluster
      type: string
    - jsonPath: .status.ready
      name: Ready
      type: string
    - jsonPath: .status.conditions[?(@.type=="Ready")].reason
      name: Reason
      type: string
    - jsonPath: .metadata.creationTimestamp
      name: Age
      type: date
    name: v1beta1
    schema:
      openAPIV3Schema:
        description: How Kubernetes is installed on one ByoMachine's host. It has the machine's name.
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
            description: >-
              Where the software comes from, and how containerd gets images. An empty spec
              installs the official releases.
            properties:
              bundleRepo:
                description: >-
                  An OCI repository that holds v0.5.0's bundles. v0.5.0's default, like none,
                  means the official releases.
                type: string
              bundleType:
                description: Not used.
                type: string
              imageRepository:
                description: >-
                  Where the sandbox image comes from. By default, the imageRepository of the
                  cluster's KubeadmControlPlane.
                type: string
              mirror:
                description: "A directory that `byohctl mirror` filled: its http or https URL, or its absolute path on the hosts."
                type: string
              pins:
                description: >-
                  Versions to install instead of the defaults, and digests to require instead of
                  the published ones.
                items:
                  description: One version of one component.
                  properties:
                    component:
                      description: >-
                        What is pinned. kubeadm, kubelet and kubectl follow the Machine's version, so
                        they take a pin for each one.
                      enum:
                      - kubeadm
                      - kubelet
                      - kubectl
                      - crictl
                      - containerd
                      - runc
                      - cni-plugins
                      type: string
                    sha256:
                      additionalProperties:
                        type: string
                      description: >-
                        The release file's digest, by architecture. With any here, a host of another
                        architecture is refused.
                      type: object
                    version:
                      description: Such as 2.1.4.
                      type: string
                  required:
                  - component
                  - version
                  type: object
                type: array
              registries:
                description: Mirrors, CAs and credentials for the registries that containerd pulls from.
                items:
                  description: How containerd reaches one registry.
                  properties:
                    mirrors:
                      description: Servers to try first, in order.
                      items:
                        description: A server that has another registry's images.
                        properties:
                          secretRef:
                            description: Its credentials and CA.
                            properties:
                              name:
                                description: The Secret's name.
                                type: string
                            required:
                            - name
                            type: object
                          url:
                            description: Its URL. A path is the whole root of its API, such as /v2/dockerhub.
                            type: string
                        required:
                        - url
                        type: object
                      type: array
                    name:
                      description: >-
                        The registry as images name it, such as docker.io or registry.example.org:5000,
                        or _default for all others.
                      type: string
                    secretRef:
                      description: Its credentials and CA.
                      properties:
                        name:
                          description: The Secret's name.
                          type: string
                      required:
                      - name
                      type: object
                    url:
                      description: Its URL, if that is not https:// and its name.
                      type: string
                  required:
                  - name
                  type: object
                type: array
              sandboxImage:
                description: >-
                  The full name of the sandbox image. By default, kubeadm's pause image in the
                  image repository.
                type: string
              secretRef:
                description: The credentials and the CA for the mirror or the bundles' registry.
                properties:
                  name:
                    description: The Secret's name.
                    type: string
                required:
                - name
                type: object
            type: object
          status:
            description: The observed state of the K8sInstallerConfig.
            properties:
              conditions:
                description: >-
                  The conditions Ready and Paused. Ready says what the config is waiting for, or
                  what is wrong with it.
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
              failureMessage:
                description: Why the installer cannot make the Secret. It is shown on the ByoMachine.
                type: string
              installationSecret:
                description: >-
                  The Secret with the installation plan, or with another installer's scripts
                  install and uninstall.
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
              ready:
                description: True once installationSecret is set.
                type: boolean
            type: object
        type: object
    served: true
    storage: true
    subresources:
      status: {}
