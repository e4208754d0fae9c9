# Generated from src/api by `make crds`.
apiVersion: apiextensions.k8s.io/v1
kind: CustomResourceDefinition
metadata:
  labels:
    cluster.x-k8s.io/v1beta1: v1beta1
    cluster.x-k8s.io/v1beta2: v1beta1
    clusterctl.cluster.x-k8s.io/move: ""
  name: k8sinstallerconfigtemplates.infrastructure.cluster.x-k8s.io
spec:
  group: infrastructure.cluster.x-k8s.io
  names:
    categories:
    - cluster-api
    kind: K8sInstallerConfigTemplate
    listKind: K8sInstallerConfigTemplateList
    plural: k8sinstallerconfigtemplates
    singular: k8sinstallerconfigtemplate
  scope: Namespaced
  versions:
  - additionalPrinterColumns:
    - jsonPath: .metadata.creationTimestamp
      name: Age
      type: date
    name: v1beta1
    schema:
      openAPIV3Schema:
        description: A template from which each ByoMachine's K8sInstallerConfig is made.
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
                required:
                - spec
                type: object
            required:
            - template
            type: object
          status:
            description: Always empty.
            type: object
        type: object
    served: true
    storage: true
    subresources:
      status: {}
