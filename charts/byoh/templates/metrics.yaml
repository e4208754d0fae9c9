{{- if .Values.serviceMonitor.enabled }}
apiVersion: v1
kind: Service
metadata:
  name: byoh-controller-manager-metrics-service
  namespace: {{ quote .Release.Namespace }}
  labels:
    control-plane: controller-manager
    {{- include "byoh.labels" . | nindent 4 }}
spec:
  selector:
    {{- include "byoh.selector" . | nindent 4 }}
  ports:
    - name: metrics
      port: 8080
      targetPort: metrics
---
apiVersion: monitoring.coreos.com/v1
kind: ServiceMonitor
metadata:
  name: byoh-controller-manager
  namespace: {{ quote .Release.Namespace }}
  labels:
    {{- merge (include "byoh.labels" . | fromYaml) (.Values.serviceMonitor.labels | default dict) | toYaml | nindent 4 }}
spec:
  selector:
    matchLabels:
      {{- include "byoh.selector" . | nindent 6 }}
  endpoints:
    - port: metrics
      path: /metrics
      {{- with .Values.serviceMonitor.interval }}
      interval: {{ . }}
      {{- end }}
{{- end }}
{{- if (.Values.prometheusRule).enabled }}
---
apiVersion: monitoring.coreos.com/v1
kind: PrometheusRule
metadata:
  name: byoh
  namespace: {{ quote .Release.Namespace }}
  labels:
    {{- merge (include "byoh.labels" . | fromYaml) (.Values.prometheusRule.labels | default dict) | toYaml | nindent 4 }}
spec:
  {{- .Files.Get "manifests/monitoring/alerts.yaml" | nindent 2 }}
{{- end }}
{{- if (.Values.grafanaDashboard).enabled }}
---
apiVersion: v1
kind: ConfigMap
metadata:
  name: byoh-dashboard
  namespace: {{ quote .Release.Namespace }}
  labels:
    {{- merge (include "byoh.labels" . | fromYaml) (.Values.grafanaDashboard.labels | default dict) | toYaml | nindent 4 }}
data:
  byoh.json: |
    {{- .Files.Get "manifests/monitoring/dashboard.json" | nindent 4 }}
{{- end }}
