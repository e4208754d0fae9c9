{{- if and (.Values.flowControl).enabled (.Capabilities.APIVersions.Has "flowcontrol.apiserver.k8s.io/v1") }}
{{- range include "byoh.objects" (list . "flow-control/*.yaml") | fromJsonArray }}
---
{{ toYaml . }}
{{- end }}
{{- end }}
