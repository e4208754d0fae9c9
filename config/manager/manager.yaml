apiVersion: v1
kind: Namespace
metadata:
  name: byoh-system
  labels:
    control-plane: controller-manager
    # A variable, because --target-namespace may name a namespace that other pods share.
    pod-security.kubernetes.io/enforce: ${BYOH_POD_SECURITY:=restricted}
---
apiVersion: v1
kind: ServiceAccount
metadata:
  name: byoh-controller-manager
  namespace: byoh-system
---
apiVersion: apps/v1
kind: Deployment
metadata:
  name: byoh-controller-manager
  namespace: byoh-system
  labels:
    control-plane: controller-manager
spec:
  replicas: 1
  selector:
    matchLabels:
      control-plane: controller-manager
  template:
    metadata:
      labels:
        control-plane: controller-manager
    spec:
      serviceAccountName: byoh-controller-manager
      terminationGracePeriodSeconds: 30
      securityContext:
        # The image's user is 65532. OpenShift assigns another, and refuses a pod that names its own.
        runAsNonRoot: true
        seccompProfile:
          type: RuntimeDefault
      containers:
        - name: manager
          image: ${BYOH_IMAGE:=localhost/byoh-controller-manager:v0.7.0}
          args:
            - --leader-elect
          env:
            - name: MANUAL_CSR_APPROVAL
              value: ${MANUAL_CSR_APPROVAL:=disable}
            - name: POD_NAMESPACE
              valueFrom:
                fieldRef:
                  fieldPath: metadata.namespace
            - name: BYOH_HOST_CREDENTIALS
              value: ${BYOH_HOST_CREDENTIALS:=certificate}
          ports:
            - name: webhook-server
              containerPort: 9443
            - name: metrics
              containerPort: 8080
            - name: healthz
              containerPort: 8081
          livenessProbe:
            httpGet:
              path: /healthz
              port: healthz
          readinessProbe:
            httpGet:
              path: /readyz
              port: healthz
          resources:
            requests:
              cpu: 100m
              memory: 128Mi
            limits:
              memory: 512Mi
          securityContext:
            allowPrivilegeEscalation: false
            readOnlyRootFilesystem: true
            capabilities:
              drop: [ALL]
          volumeMounts:
            - name: cert
              mountPath: /tmp/k8s-webhook-server/serving-certs
              readOnly: true
      volumes:
        - name: cert
          secret:
            secretName: byoh-webhook-service-cert
