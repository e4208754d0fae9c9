# Tokens ask for a host's first credentials, and agents for a renewal. All else that a host may do is in its own Role.
apiVersion: rbac.authorization.k8s.io/v1
kind: ClusterRole
metadata:
  name: byoh-system-enrolment
rules:
  - apiGroups: [certificates.k8s.io]
    resources: [certificatesigningrequests]
    verbs: [create, get, list, watch]
  # How a host whose ByoHost has left finds its handover. Kubernetes allows it to everyone, unless that was removed.
  - apiGroups: [authorization.k8s.io]
    resources: [selfsubjectrulesreviews]
    verbs: [create]
---
apiVersion: rbac.authorization.k8s.io/v1
kind: ClusterRoleBinding
metadata:
  name: byoh-system-enrolment
roleRef:
  apiGroup: rbac.authorization.k8s.io
  kind: ClusterRole
  name: byoh-system-enrolment
subjects:
  - apiGroup: rbac.authorization.k8s.io
    kind: Group
    name: system:bootstrappers:byoh
  - apiGroup: rbac.authorization.k8s.io
    kind: Group
    name: byoh:agents
  # The same two with --host-credentials service-account.
  - apiGroup: rbac.authorization.k8s.io
    kind: Group
    name: system:serviceaccounts:byoh-system-enrollment
  - apiGroup: rbac.authorization.k8s.io
    kind: Group
    name: system:serviceaccounts:byoh-system-hosts
  # The agent that replaces v0.5.0's asks with the old certificate.
  - apiGroup: rbac.authorization.k8s.io
    kind: Group
    name: byoh:hosts
