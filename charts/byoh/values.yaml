image:
  # A release's packaged chart has the name under which its image is published.
  repository: localhost/byoh-controller-manager
  # By default the chart's appVersion.
  tag: ""
  # Such as sha256:..., in place of the tag.
  digest: ""
  pullPolicy: IfNotPresent
# Such as [{name: registry}].
imagePullSecrets: []

# One replica reconciles; all serve the webhooks.
replicas: 1
resources:
  requests:
    cpu: 100m
    memory: 128Mi
  limits:
    memory: 512Mi

nodeSelector: {}
tolerations: []
affinity: {}
topologySpreadConstraints: []
priorityClassName: ""
podLabels: {}
podAnnotations: {}
# The image's user is 65532. OpenShift assigns another, and refuses a pod that names its own.
podSecurityContext:
  runAsNonRoot: true
  seccompProfile:
    type: RuntimeDefault

# The manager's flags. An empty one keeps the manager's default.
manager:
  # What hosts authenticate with: certificate, or service-account on EKS, GKE and OpenShift.
  hostCredentials: certificate
  # Every new host's key waits for `byohctl host approve`.
  manualCSRApproval: false
  # How long a host may be silent (90s).
  hostOfflineAfter: ""
  # How long a deleted machine waits for a clean host (5m).
  releaseTimeout: ""
  # Reconcile only this namespace.
  namespace: ""
  # Reconcile only objects with this value in the label cluster.x-k8s.io/watch-filter.
  watchFilter: ""
  # A token may enroll hosts in any namespace.
  allowCrossNamespaceHosts: false
  # 4 adds debug messages.
  verbosity: 0
  # text or json (text).
  loggingFormat: ""
  extraArgs: []
  extraEnv: []

inPlaceUpgrades:
  # Registers the manager's runtime hooks. It needs Cluster API's feature gates InPlaceUpdates and RuntimeSDK. Cluster API
  # does not start while the manager is down, so run two replicas.
  enabled: false
  # A label selector, for when another extension serves the other namespaces.
  namespaceSelector: {}

flowControl:
  # A priority level of the API server for the agents, where Kubernetes is 1.29 or later.
  enabled: true

certManager:
  # Without cert-manager, the chart generates the webhooks' certificate once, for ten years.
  enabled: true

clusterctl:
  # Enters the provider in clusterctl's inventory, where `clusterctl move` looks for it in the target. While it is there,
  # `clusterctl upgrade` of any provider needs our entry in clusterctl.yaml.
  inventory: false

podDisruptionBudget:
  enabled: false
  maxUnavailable: 1

# For the Prometheus Operator.
serviceMonitor:
  enabled: false
  interval: 30s
  labels: {}
prometheusRule:
  enabled: false
  labels: {}

# A ConfigMap with the dashboard, for Grafana's sidecar.
grafanaDashboard:
  enabled: false
  labels:
    grafana_dashboard: "1"
