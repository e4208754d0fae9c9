# Generated from src/api by `make crds`.
apiVersion: apiextensions.k8s.io/v1
kind: CustomResourceDefinition
metadata:
  labels:
    cluster.x-k8s.io/v1beta1: v1beta1
    cluster.x-k8s.io/v1beta2: v1beta1
  name: bootstrapkubeconfigs.infrastructure.cluster.x-k8s.io
spec:
  group: infrastructure.cluster.x-k8s.io
  names:
    categories:
    - cluster-api
    kind: BootstrapKubeconfig
    listKind: BootstrapKubeconfigList
    plural: bootstrapkubeconfigs
    singular: bootstrapkubeconfig
  scope: Namespaced
  versions:
  - additionalPrinterColumns:
    - jsonPath: .spec.apiserver
      name: Server
      type: string
    - jsonPath: .status.conditions[?(@.type=="Ready")].status
      name: Ready
      type: string
    - jsonPath: .status.conditions[?(@.type=="Ready")].reason
      name: Reason
      type: string
    - jsonPath: .status.expiresAt
      name: Expires
      type: string
    - jsonPath: .metadata.creationTimestamp
      name: Age
      type: date
    name: v1beta1
    schema:
      openAPIV3Schema:
        description: >-
          A kubeconfig with a short-lived token that enrolls hosts in this namespace.
          Deleting it revokes the token.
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
            description: How hosts reach the management cluster, and which hosts the token admits.
            properties:
              apiserver:
                description: The API server, as `https://host:port`.
                type: string
              certificate-authority-data:
                description: "The API server's CA certificates: PEM, encoded in base64."
                type: string
              hostLabels:
                additionalProperties:
                  type: string
                description: >-
                  Labels for each host that the token admits. Hosts cannot give themselves one
                  under trusted.byoh.infrastructure.cluster.x-k8s.io/, so a selector can rely on
                  those.
                maxProperties: 64
                type: object
              insecure-skip-tls-verify:
                default: false
                description: >-
                  Makes hosts trust any server at that address. Whoever answers there gets root
                  on them.
                type: boolean
              knownHostsOnly:
                description: >-
                  Admits only a host whose ByoHost has its key already, as after a move. Such a
                  token adds no host.
                type: boolean
              maxUses:
                description: >-
                  How many hosts the token admits. By default, any number. A host whose key is
                  known already is not counted.
                format: int32
                maximum: 10000
                minimum: 1
                type: integer
              ttlSeconds:
                description: How long the token lasts, from the creation of this object. The default is 1800.
                format: int32
                minimum: 1
                type: integer
            required:
            - apiserver
            - certificate-authority-data
            type: object
          status:
            description: The observed state of the BootstrapKubeconfig.
            properties:
              bootstrapKubeconfigData:
                description: >-
                  The kubeconfig for the agent's --bootstrap-kubeconfig. It holds the token, and
                  is a secret.
                type: string
              conditions:
                description: Ready is True while the token works.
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
              expiresAt:
                description: When the token stops working.
                format: date-time
                type: string
              uses:
                description: How many hosts a token with maxUses has admitted.
                format: int32
                type: integer
            type: object
        type: object
    served: true
    storage: true
    subresources:
      status: {}
