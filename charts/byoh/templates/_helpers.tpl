{{/* The selector of the Deployment that clusterctl installs, which cannot change. */}}
{{- define "byoh.selector" -}}
cluster.x-k8s.io/provider: infrastructure-byoh
control-plane: controller-manager
{{- end }}

{{- define "byoh.labels" -}}
cluster.x-k8s.io/provider: infrastructure-byoh
app.kubernetes.io/name: byoh
app.kubernetes.io/instance: {{ quote .Release.Name }}
app.kubernetes.io/version: {{ quote .Chart.AppVersion }}
app.kubernetes.io/managed-by: {{ .Release.Service }}
{{- end }}

{{/* Two names, so that neither Helm nor cert-manager meets the other's Secret when certManager.enabled changes. */}}
{{- define "byoh.certificateSecret" -}}
{{ ternary "byoh-webhook-service-cert" "byoh-webhook-generated-cert" .Values.certManager.enabled }}
{{- end }}

{{/*
Takes the root and a pattern. Gives the objects of those files in manifests/, which are copies of what clusterctl installs,
as a JSON list: labelled, and in the release's namespace.
*/}}
{{- define "byoh.objects" -}}
{{- $root := first . }}
{{- $namespace := $root.Release.Namespace }}
{{- $objects := list }}
{{- range $path, $_ := $root.Files.Glob (printf "manifests/%s" (last .)) }}
  {{- $text := $root.Files.Get $path | replace "namespace: byoh-system" (printf "namespace: %q" $namespace) }}
  {{- $text = $text | replace ".byoh-system.svc" (printf ".%s.svc" $namespace) }}
  {{- $text = $text | replace ": byoh-system/" (printf ": %s/" $namespace) }}
  {{- range splitList "\n---\n" $text }}
    {{- $object := fromYaml . }}
    {{- $_ := merge $object.metadata (dict "labels" (include "byoh.labels" $root | fromYaml)) }}
    {{- $objects = append $objects $object }}
  {{- end }}
{{- end }}
{{- toJson $objects }}
{{- end }}
