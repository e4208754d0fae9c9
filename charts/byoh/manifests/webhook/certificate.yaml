apiVersion: cert-manager.io/v1
kind: Issuer
metadata:
  name: byoh-selfsigned-issuer
  namespace: byoh-system
spec:
  selfSigned: {}
---
apiVersion: cert-manager.io/v1
kind: Certificate
metadata:
  name: byoh-serving-cert
  namespace: byoh-system
spec:
  dnsNames:
    - byoh-webhook-service.byoh-system.svc
    - byoh-webhook-service.byoh-system.svc.cluster.local
  issuerRef:
    kind: Issuer
    name: byoh-selfsigned-issuer
  secretName: byoh-webhook-service-cert
