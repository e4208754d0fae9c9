{{- if .Values.inPlaceUpgrades.enabled }}
apiVersion: runtime.cluster.x-k8s.io/v1beta2
kind: ExtensionConfig
metadata:
  name: byoh
  labels:
    {{- include "byoh.labels" . | nindent 4 }}
  annotations:
    runtime.cluster.x-k8s.io/inject-ca-from-secret: {{ printf "%s/%s" .Release.Namespace (include "byoh.certificateSecret" .) | quote }}
spec:
  clientConfig:
    service:
      name: byoh-webhook-service
      namespace: {{ quote .Release.Namespace }}
      port: 443
  namespaceSelector:
    {{- toYaml .Values.inPlaceUpgrades.namespaceSelector | nindent 4 }}
{{- end }}
