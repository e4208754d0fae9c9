apiVersion: v1
kind: Service
metadata:
  name: byoh-webhook-service
  namespace: byoh-system
spec:
  selector:
    control-plane: controller-manager
  ports:
    - port: 443
      targetPort: 9443
---
apiVersion: admissionregistration.k8s.io/v1
kind: ValidatingWebhookConfiguration
metadata:
  name: byoh-validating-webhook-configuration
  annotations:
    cert-manager.io/inject-ca-from: byoh-system/byoh-serving-cert
webhooks:
  - name: vbyohost.kb.io
    admissionReviewVersions: [v1]
    failurePolicy: Fail
    sideEffects: None
    clientConfig:
      service:
        name: byoh-webhook-service
        namespace: byoh-system
        path: /validate-infrastructure-cluster-x-k8s-io-v1beta1-byohost
    rules:
      - apiGroups: [infrastructure.cluster.x-k8s.io]
        apiVersions: [v1beta1]
        operations: [CREATE, UPDATE, DELETE]
        resources: [byohosts]
  - name: vbyohoststatus.kb.io
    admissionReviewVersions: [v1]
    failurePolicy: Fail
    sideEffects: None
    clientConfig:
      service:
        name: byoh-webhook-service
        namespace: byoh-system
        path: /validate-infrastructure-cluster-x-k8s-io-v1beta1-byohost-status
    rules:
      - apiGroups: [infrastructure.cluster.x-k8s.io]
        apiVersions: [v1beta1]
        operations: [UPDATE]
        resources: [byohosts/status]
    objectSelector:
      matchExpressions:
        - {key: byoh.infrastructure.cluster.x-k8s.io/legacy-agent, operator: DoesNotExist}
    # Spares honest reports the call, so that they arrive while the manager is down. Before Kubernetes 1.28 all are sent.
    matchConditions:
      - name: from-a-host
        expression: >-
          has(request.userInfo.groups) &&
          request.userInfo.groups.exists(group, group in ['byoh:agents', 'system:serviceaccounts:byoh-system-hosts'])
      - name: changes-the-managers-part
        expression: >-
          ['phase', 'conditions', 'machineRef'].exists(field,
          (has(object.status) && field in object.status ? [object.status[field]] : []) !=
          (has(oldObject.status) && field in oldObject.status ? [oldObject.status[field]] : []))
  # This one fails open: if v0.5.0's agent cannot store that it has bootstrapped, it does so again and resets the node.
  - name: vbyohostlegacystatus.kb.io
    admissionReviewVersions: [v1]
    failurePolicy: Ignore
    sideEffects: None
    timeoutSeconds: 5
    clientConfig:
      service:
        name: byoh-webhook-service
        namespace: byoh-system
        path: /validate-infrastructure-cluster-x-k8s-io-v1beta1-byohost-status
    rules:
      - apiGroups: [infrastructure.cluster.x-k8s.io]
        apiVersions: [v1beta1]
        operations: [UPDATE]
        resources: [byohosts/status]
    matchConditions:
      - name: from-a-go-agent
        expression: "has(request.userInfo.groups) && 'byoh:hosts' in request.userInfo.groups"
  - name: vbootstrapkubeconfig.kb.io
    admissionReviewVersions: [v1]
    failurePolicy: Fail
    sideEffects: None
    clientConfig:
      service:
        name: byoh-webhook-service
        namespace: byoh-system
        path: /validate-infrastructure-cluster-x-k8s-io-v1beta1-bootstrapkubeconfig
    rules:
      - apiGroups: [infrastructure.cluster.x-k8s.io]
        apiVersions: [v1beta1]
        operations: [CREATE, UPDATE]
        resources: [bootstrapkubeconfigs]
  - name: vbyomaintenance.kb.io
    admissionReviewVersions: [v1]
    failurePolicy: Fail
    sideEffects: None
    clientConfig:
      service:
        name: byoh-webhook-service
        namespace: byoh-system
        path: /validate-infrastructure-cluster-x-k8s-io-v1beta1-byomaintenance
    rules:
      - apiGroups: [infrastructure.cluster.x-k8s.io]
        apiVersions: [v1beta1]
        operations: [CREATE, UPDATE]
        resources: [byomaintenances]
  # This one fails open, so that clusters can be applied while the manager starts. Conditions name the same mistakes.
  - name: vspecs.kb.io
    admissionReviewVersions: [v1]
    failurePolicy: Ignore
    sideEffects: None
    timeoutSeconds: 5
    clientConfig:
      service:
        name: byoh-webhook-service
        namespace: byoh-system
        path: /validate-infrastructure-cluster-x-k8s-io-v1beta1-specs
    rules:
      - apiGroups: [infrastructure.cluster.x-k8s.io]
        apiVersions: [v1beta1]
        operations: [CREATE, UPDATE]
        resources: [byoclusters, byoclustertemplates, k8sinstallerconfigtemplates]
      - apiGroups: [infrastructure.cluster.x-k8s.io]
        apiVersions: [v1beta1]
        operations: [CREATE, UPDATE, DELETE]
        resources: [byomachinetemplates]
  # Keeps Cluster API from replacing a node unannounced, under the upgradeStrategy InPlace. It fails open, since it sees
  # the Machines of every provider.
  - name: vmachinedeletion.kb.io
    admissionReviewVersions: [v1]
    failurePolicy: Ignore
    sideEffects: None
    timeoutSeconds: 10
    clientConfig:
      service:
        name: byoh-webhook-service
        namespace: byoh-system
        path: /validate-infrastructure-cluster-x-k8s-io-v1beta1-machine-deletion
    rules:
      - apiGroups: [cluster.x-k8s.io]
        apiVersions: [v1beta2]
        operations: [DELETE]
        resources: [machines]
    matchConditions:
      - name: of-a-byomachine
        expression: "oldObject.spec.infrastructureRef.kind == 'ByoMachine'"
