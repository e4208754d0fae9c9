apiVersion: rbac.authorization.k8s.io/v1
kind: ClusterRole
metadata:
  name: byoh-manager-role
rules:
  # The whole group, since third-party installers put their kinds in it.
  - apiGroups: [infrastructure.cluster.x-k8s.io]
    resources: ["*"]
    verbs: [get, list, watch, create]
  - apiGroups: [infrastructure.cluster.x-k8s.io]
    resources:
      - bootstrapkubeconfigs
      - bootstrapkubeconfigs/status
      - byoclusters
      - byoclusters/status
      - byohosts
      - byohosts/status
      - byomachines
      - byomachines/status
      - byomachinetemplates/status
      - byomaintenances
      - byomaintenances/status
      - k8sinstallerconfigs
      - k8sinstallerconfigs/status
    verbs: [patch]
  # Giving a restored config its owner back takes this verb, under OwnerReferencesPermissionEnforcement.
  - apiGroups: [infrastructure.cluster.x-k8s.io]
    resources: [k8sinstallerconfigs]
    verbs: [delete]
  - apiGroups: [cluster.x-k8s.io]
    resources: [clusters, machines]
    verbs: [get, list, watch]
  # The imageRepository that the sandbox image follows, and the replicas that tell a rollout from scaling.
  - apiGroups: [controlplane.cluster.x-k8s.io]
    resources: [kubeadmcontrolplanes]
    verbs: [get]
  # Patch: start an update in place, and shield a node from health checks. Delete: a surge Machine with no host.
  - apiGroups: [cluster.x-k8s.io]
    resources: [machines]
    verbs: [patch, delete]
  # What is being rolled out.
  - apiGroups: [cluster.x-k8s.io]
    resources: [machinedeployments]
    verbs: [get]
  - apiGroups: [bootstrap.cluster.x-k8s.io]
    resources: [kubeadmconfigs, kubeadmconfigtemplates]
    verbs: [get]
  # The outdated expiry date of a node's certificates; a single node's taints, which its joinConfiguration must have too.
  - apiGroups: [bootstrap.cluster.x-k8s.io]
    resources: [kubeadmconfigs]
    verbs: [patch]
  - apiGroups: [controlplane.cluster.x-k8s.io]
    resources: [kubeadmcontrolplanes]
    verbs: [patch]
  - apiGroups: [runtime.cluster.x-k8s.io]
    resources: [extensionconfigs]
    resourceNames: [byoh]
    verbs: [get]
  # Get: workload kubeconfigs, installers' logins, and what it grants to hosts. Create and delete: installation plans,
  # and tokens in kube-system, where clusterctl cannot install a Role.
  - apiGroups: [""]
    resources: [secrets]
    verbs: [get, create, delete]
  - apiGroups: [""]
    resources: [namespaces]
    verbs: [get]
  # With --host-credentials service-account: its two namespaces, in which clusterctl cannot install a Role either.
  - apiGroups: [""]
    resources: [namespaces]
    verbs: [create]
  - apiGroups: [""]
    resources: [serviceaccounts]
    verbs: [get, list, watch, create, patch, delete]
  - apiGroups: [events.k8s.io]
    resources: [events]
    verbs: [create]
  # Each host's access, and leader election.
  - apiGroups: [rbac.authorization.k8s.io]
    resources: [roles, rolebindings]
    verbs: [list, watch, create, patch, delete]
  # v0.5.0's grants to all its agents, which are emptied once each has its own.
  - apiGroups: [rbac.authorization.k8s.io]
    resources: [clusterroles]
    resourceNames: [byoh-byohost-editor-role, byoh-secret-reader-clusterrole]
    verbs: [get, patch]
  - apiGroups: [coordination.k8s.io]
    resources: [leases]
    verbs: [get, list, watch, create, patch, delete]
  - apiGroups: [certificates.k8s.io]
    resources: [certificatesigningrequests]
    verbs: [get, list, watch]
  - apiGroups: [certificates.k8s.io]
    resources: [certificatesigningrequests/approval]
    verbs: [patch]
  # Denying takes this verb too, and a token's request to any other built-in signer is denied.
  - apiGroups: [certificates.k8s.io]
    resources: [signers]
    resourceNames: [kubernetes.io/*, infrastructure.cluster.x-k8s.io/byoh-host-token]
    verbs: [approve]
  - apiGroups: [authorization.k8s.io]
    resources: [subjectaccessreviews]
    verbs: [create]
---
apiVersion: rbac.authorization.k8s.io/v1
kind: ClusterRoleBinding
metadata:
  name: byoh-manager-rolebinding
roleRef:
  apiGroup: rbac.authorization.k8s.io
  kind: ClusterRole
  name: byoh-manager-role
subjects:
  - kind: ServiceAccount
    name: byoh-controller-manager
    namespace: byoh-system
