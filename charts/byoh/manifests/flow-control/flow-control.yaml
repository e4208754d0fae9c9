# Agents queue for the API server apart from everyone else, so that thousands of them cannot delay an administrator.
# It needs Kubernetes 1.29.
apiVersion: flowcontrol.apiserver.k8s.io/v1
kind: PriorityLevelConfiguration
metadata:
  name: byoh-agents
  labels:
    cluster.x-k8s.io/provider: infrastructure-byoh
spec:
  type: Limited
  limited:
    # As many as global-default has, where they would otherwise be.
    nominalConcurrencyShares: 20
    lendablePercent: 50
    borrowingLimitPercent: 100
    limitResponse:
      type: Queue
      queuing:
        queues: 128
        handSize: 4
        queueLengthLimit: 50
---
apiVersion: flowcontrol.apiserver.k8s.io/v1
kind: FlowSchema
metadata:
  name: byoh-agents
  labels:
    cluster.x-k8s.io/provider: infrastructure-byoh
spec:
  priorityLevelConfiguration:
    name: byoh-agents
  # After Kubernetes' own components, and before service-accounts at 9000.
  matchingPrecedence: 2000
  distinguisherMethod:
    type: ByUser
  rules:
    - subjects:
        - {kind: Group, group: {name: "byoh:agents"}}
        - {kind: Group, group: {name: "system:bootstrappers:byoh"}}
        - {kind: Group, group: {name: "system:serviceaccounts:byoh-system-hosts"}}
        - {kind: Group, group: {name: "system:serviceaccounts:byoh-system-enrollment"}}
        # The agents of v0.5.0.
        - {kind: Group, group: {name: "byoh:hosts"}}
      resourceRules:
        - {verbs: ["*"], apiGroups: ["*"], resources: ["*"], namespaces: ["*"], clusterScope: true}
      nonResourceRules:
        - {verbs: ["*"], nonResourceURLs: ["*"]}
