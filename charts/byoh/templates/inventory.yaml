{{- if and .Values.clusterctl.inventory (.Capabilities.APIVersions.Has "clusterctl.cluster.x-k8s.io/v1alpha3/Provider") }}
apiVersion: clusterctl.cluster.x-k8s.io/v1alpha3
kind: Provider
metadata:
  name: infrastructure-byoh
  namespace: {{ quote .Release.Namespace }}
  labels:
    clusterctl.cluster.x-k8s.io: ""
    clusterctl.cluster.x-k8s.io/core: inventory
    {{- include "byoh.labels" . | nindent 4 }}
providerName: byoh
type: InfrastructureProvider
{{- if .Capabilities.APIVersions.Has "cluster.x-k8s.io/v1beta2" }}
version: {{ quote .Chart.AppVersion }}
{{- else }}
{{- /* The same build, in the release series of the old contract. */}}
{{- $version := semver .Chart.AppVersion }}
version: v0.6.{{ add (mul $version.Minor 100) $version.Patch }}
{{- end }}
{{- end }}
