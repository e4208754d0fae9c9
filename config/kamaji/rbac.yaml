# Lets Kamaji's control-plane provider write a cluster's endpoint to its ByoCluster. It ships such rules only for the
# infrastructure providers that it knows.
apiVersion: rbac.authorization.k8s.io/v1
kind: ClusterRole
metadata:
  name: byoh-kamaji
rules:
  - apiGroups: [infrastructure.cluster.x-k8s.io]
    resources: [byoclusters]
    verbs: [get, list, watch, patch]
---
apiVersion: rbac.authorization.k8s.io/v1
kind: ClusterRoleBinding
metadata:
  name: byoh-kamaji
roleRef:
  apiGroup: rbac.authorization.k8s.io
  kind: ClusterRole
  name: byoh-kamaji
subjects:
  - kind: ServiceAccount
    name: capi-kamaji-controller-manager
    namespace: kamaji-system
---
# From Cluster API v1.14 on, kubeadm's bootstrap provider reads the control plane's version before it lets a worker join.
# It ships that right only for KubeadmControlPlanes.
apiVersion: rbac.authorization.k8s.io/v1
kind: ClusterRole
metadata:
  name: byoh-kamaji-bootstrap
rules:
  - apiGroups: [controlplane.cluster.x-k8s.io]
    resources: [kamajicontrolplanes]
    verbs: [get]
---
apiVersion: rbac.authorization.k8s.io/v1
kind: ClusterRoleBinding
metadata:
  name: byoh-kamaji-bootstrap
roleRef:
  apiGroup: rbac.authorization.k8s.io
  kind: ClusterRole
  name: byoh-kamaji-bootstrap
subjects:
  - kind: ServiceAccount
    name: capi-kubeadm-bootstrap-manager
    namespace: capi-kubeadm-bootstrap-system
