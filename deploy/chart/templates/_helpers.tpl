{{/* Short enough for the suffixes that pods and revisions get. */}}
{{- define "benchd.name" -}}
{{- $release := .Release.Name | replace "." "-" -}}
{{- if and (hasPrefix "benchd" $release) (le (len $release) 48) -}}
{{ $release }}
{{- else if le (len $release) 41 -}}
benchd-{{ $release }}
{{- else -}}
benchd-{{ trunc 32 $release }}-{{ sha256sum $release | trunc 8 }}
{{- end -}}
{{- end }}

{{/* Prometheus's `job`. The alerts need "benchd" in it, and two releases must not share one. */}}
{{- define "benchd.job" -}}
{{ .Release.Namespace }}/{{ include "benchd.name" . }}
{{- end }}

{{- define "benchd.labels" -}}
app.kubernetes.io/name: benchd
app.kubernetes.io/instance: {{ .Release.Name | quote }}
{{- end }}

{{- define "benchd.daemonLabels" -}}
{{ include "benchd.labels" . }}
app.kubernetes.io/component: daemon
{{- end }}

{{/* Where the configuration looks for pods through this cluster's API, as a JSON list. */}}
{{- define "benchd.namespaces" -}}
{{- $found := list -}}
{{- range .Values.config.discovery -}}
{{- if and .kubernetes (not .kubernetes.api) -}}
{{- $found = append $found (.kubernetes.namespace | default $.Release.Namespace | toString) -}}
{{- $source := kindIs "map" .energy | ternary .energy (dict "source" .energy) -}}
{{- if eq ($source.source | toString | trim | lower) "dcgm-exporter" -}}
{{- $given := .kubernetes.dcgm_exporter -}}
{{- $exporter := kindIs "map" $given | ternary $given (dict "namespace" $given) -}}
{{- $found = append $found ($exporter.namespace | default "gpu-operator" | toString) -}}
{{- end -}}
{{- end -}}
{{- end -}}
{{ uniq $found | toJson }}
{{- end }}

{{/* What the daemon's pods and the Job's have in common. */}}
{{- define "benchd.pod" -}}
securityContext: {{ toJson .Values.podSecurityContext }}
{{- range $key := list "imagePullSecrets" "nodeSelector" "tolerations" "affinity" "priorityClassName" }}
{{- with get $.Values $key }}
{{ $key }}: {{ toJson . }}
{{- end }}
{{- end }}
{{- end }}

{{- define "benchd.container" -}}
name: benchd
image: {{ required "set image: build deploy/Dockerfile and push it" .Values.image | quote }}
imagePullPolicy: {{ .Values.imagePullPolicy }}
terminationMessagePolicy: FallbackToLogsOnError
securityContext:
  allowPrivilegeEscalation: false
  readOnlyRootFilesystem: true
  capabilities: {drop: [ALL]}
{{- end }}

{{/* No mount has a subPath, which Kubernetes would never update. */}}
{{- define "benchd.mounts" -}}
{{- range $index, $name := .Values.secrets }}
- {name: secret-{{ $index }}, mountPath: /secrets/{{ $name }}, readOnly: true}
{{- end }}
{{- range .Values.volumeMounts }}
- {{ toJson . }}
{{- end }}
{{- end }}

{{- define "benchd.volumes" -}}
{{- range $index, $name := .Values.secrets }}
- {name: secret-{{ $index }}, secret: {secretName: {{ quote $name }}}}
{{- end }}
{{- range .Values.volumes }}
- {{ toJson . }}
{{- end }}
{{- end }}
