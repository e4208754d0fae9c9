{{- $certificate := dict }}
{{- if .Values.certManager.enabled }}
{{- range include "byoh.objects" (list . "webhook/certificate.yaml") | fromJsonArray }}
---
{{ toYaml . }}
{{- end }}
{{- else }}
{{- $secret := include "byoh.certificateSecret" . }}
{{- $certificate = (lookup "v1" "Secret" .Release.Namespace $secret).data }}
{{- if not $certificate }}
  {{- $service := printf "byoh-webhook-service.%s.svc" .Release.Namespace }}
  {{- $ca := genCA "byoh-webhook-ca" 3650 }}
  {{- $pair := genSignedCert "byoh-webhook-service" nil (list $service (printf "%s.cluster.local" $service)) 3650 $ca }}
  {{- $certificate = dict "ca.crt" (b64enc $ca.Cert) "tls.crt" (b64enc $pair.Cert) "tls.key" (b64enc $pair.Key) }}
{{- end }}
---
apiVersion: v1
kind: Secret
metadata:
  name: {{ $secret }}
  namespace: {{ quote .Release.Namespace }}
  labels:
    {{- include "byoh.labels" . | nindent 4 }}
type: kubernetes.io/tls
data:
  {{- toYaml $certificate | nindent 2 }}
{{- end }}

{{- range include "byoh.objects" (list . "webhook/webhook.yaml") | fromJsonArray }}
{{- if eq .kind "Service" }}
  {{- $_ := set .spec "selector" (include "byoh.selector" $ | fromYaml) }}
{{- else if $certificate }}
  {{- $_ := unset .metadata.annotations "cert-manager.io/inject-ca-from" }}
  {{- range .webhooks }}
    {{- $_ := set .clientConfig "caBundle" (get $certificate "ca.crt") }}
  {{- end }}
{{- end }}
{{- if semverCompare "<1.28.0-0" $.Capabilities.KubeVersion.Version }}
  {{- range .webhooks }}
    {{- $_ := unset . "matchConditions" }}
  {{- end }}
{{- end }}
---
{{ toYaml . }}
{{- end }}
