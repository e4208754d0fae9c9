apiVersion: apps/v1
kind: Deployment
metadata:
  name: byoh-controller-manager
  namespace: {{ quote .Release.Namespace }}
  labels:
    control-plane: controller-manager
    {{- include "byoh.labels" . | nindent 4 }}
spec:
  replicas: {{ .Values.replicas }}
  selector:
    matchLabels:
      {{- include "byoh.selector" . | nindent 6 }}
  template:
    metadata:
      labels:
        {{- merge (include "byoh.selector" . | fromYaml) (.Values.podLabels | default dict) | toYaml | nindent 8 }}
      {{- with .Values.podAnnotations }}
      annotations:
        {{- toYaml . | nindent 8 }}
      {{- end }}
    spec:
      serviceAccountName: byoh-controller-manager
      terminationGracePeriodSeconds: 30
      securityContext:
        {{- toYaml .Values.podSecurityContext | nindent 8 }}
      {{- $asGiven := list "imagePullSecrets" "nodeSelector" "tolerations" "affinity" "topologySpreadConstraints" }}
      {{- range $field := append $asGiven "priorityClassName" }}
      {{- with get $.Values $field }}
      {{- dict $field . | toYaml | nindent 6 }}
      {{- end }}
      {{- end }}
      containers:
        - name: manager
          {{- with .Values.image }}
          {{- if .digest }}
          image: {{ printf "%s@%s" .repository .digest | quote }}
          {{- else }}
          image: {{ printf "%s:%s" .repository (.tag | default $.Chart.AppVersion) | quote }}
          {{- end }}
          imagePullPolicy: {{ .pullPolicy }}
          {{- end }}
          {{- with .Values.manager }}
          args:
            - --leader-elect
            {{- $flags := dict "namespace" .namespace "watch-filter" .watchFilter "v" .verbosity }}
            {{- $_ := set $flags "host-offline-after" .hostOfflineAfter }}
            {{- $_ := set $flags "release-timeout" .releaseTimeout }}
            {{- $_ := set $flags "allow-cross-namespace-hosts" .allowCrossNamespaceHosts }}
            {{- $_ := set $flags "logging-format" .loggingFormat }}
            {{- range $flag, $value := $flags }}
            {{- if $value }}
            - {{ printf "--%s=%v" $flag $value | quote }}
            {{- end }}
            {{- end }}
            {{- range .extraArgs }}
            - {{ quote . }}
            {{- end }}
          env:
            - name: MANUAL_CSR_APPROVAL
              value: {{ if .manualCSRApproval }}enable{{ else }}disable{{ end }}
            - name: POD_NAMESPACE
              valueFrom:
                fieldRef:
                  fieldPath: metadata.namespace
            - name: BYOH_HOST_CREDENTIALS
              value: {{ .hostCredentials | default "certificate" }}
            {{- with .extraEnv }}
            {{- toYaml . | nindent 12 }}
            {{- end }}
          {{- end }}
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
            {{- toYaml .Values.resources | nindent 12 }}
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
            secretName: {{ include "byoh.certificateSecret" . }}
