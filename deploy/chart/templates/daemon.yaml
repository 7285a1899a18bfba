{{- if .Values.config }}
{{- $name := include "benchd.name" . }}
{{- $web := .Values.web }}
{{- $scheme := ternary "HTTP" "HTTPS" (empty $web.tlsSecret) }}
apiVersion: v1
kind: ConfigMap
metadata:
  name: {{ $name }}
  namespace: {{ quote .Release.Namespace }}
  labels: {{- include "benchd.daemonLabels" . | nindent 4 }}
data:
  benchd.yaml: | {{- toYaml .Values.config | nindent 4 }}
---
apiVersion: v1
kind: Service
metadata:
  name: {{ $name }}
  namespace: {{ quote .Release.Namespace }}
  labels: {{- include "benchd.daemonLabels" . | nindent 4 }}
spec:
  clusterIP: None # each shard has its own metrics, so nothing may balance over them
  selector: {{- include "benchd.daemonLabels" . | nindent 4 }}
  ports: [{name: web, port: 9788, targetPort: web}]
---
apiVersion: apps/v1
kind: StatefulSet
metadata:
  name: {{ $name }}
  namespace: {{ quote .Release.Namespace }}
  labels: {{- include "benchd.daemonLabels" . | nindent 4 }}
spec:
  serviceName: {{ $name }}
  replicas: {{ .Values.shards }}
  podManagementPolicy: Parallel
  selector:
    matchLabels: {{- include "benchd.daemonLabels" . | nindent 6 }}
  template:
    metadata:
      # No checksum of the configuration: benchd reloads, and keeps its counters.
      annotations: {{ toJson .Values.podAnnotations }}
      labels: {{ merge (include "benchd.daemonLabels" . | fromYaml) .Values.podLabels | toJson }}
    spec:
      {{- include "benchd.pod" . | nindent 6 }}
      serviceAccountName: {{ $name }}
      automountServiceAccountToken: {{ ne (include "benchd.namespaces" .) "[]" }}
      terminationGracePeriodSeconds: 15
      containers:
        - {{- include "benchd.container" . | nindent 10 }}
          args:
            - run
            - /etc/benchd/benchd.yaml
            - --listen=:9788 # IPv4 and IPv6, whichever the cluster has
            - --shard=$(SHARD)/{{ .Values.shards }}
            {{- $podUrl := printf "%s://%s-$(SHARD).%s.%s.svc:9788" (lower $scheme) $name $name .Release.Namespace }}
            - {{ print "--web-external-url=" ($web.externalUrl | default $podUrl) | quote }}
            {{- if $web.tlsSecret }}
            - --web-cert-file=/web/tls/tls.crt
            - --web-key-file=/web/tls/tls.key
            {{- end }}
            {{- if $web.passwordSecret }}
            - --web-password-file=/web/password/password
            {{- end }}
            {{- range .Values.flags }}
            - {{ quote . }}
            {{- end }}
          env:
            - name: SHARD
              valueFrom: {fieldRef: {fieldPath: "metadata.labels['apps.kubernetes.io/pod-index']"}}
            {{- range .Values.env }}
            - {{ toJson . }}
            {{- end }}
          ports: [{name: web, containerPort: 9788}]
          startupProbe:
            httpGet: {path: /-/healthy, port: web, scheme: {{ $scheme }}}
            periodSeconds: 2
            failureThreshold: 150 # a large dataset is read before the port opens
          livenessProbe:
            httpGet: {path: /-/healthy, port: web, scheme: {{ $scheme }}}
            timeoutSeconds: 5
            failureThreshold: 6
          readinessProbe:
            httpGet: {path: /-/ready, port: web, scheme: {{ $scheme }}}
            timeoutSeconds: 5
          resources: {{ toJson .Values.resources }}
          volumeMounts:
            - {name: config, mountPath: /etc/benchd, readOnly: true}
            - {name: state, mountPath: /var/lib/benchd}
            {{- if $web.tlsSecret }}
            - {name: web-tls, mountPath: /web/tls, readOnly: true}
            {{- end }}
            {{- if $web.passwordSecret }}
            - {name: web-password, mountPath: /web/password, readOnly: true}
            {{- end }}
            {{- include "benchd.mounts" . | nindent 12 }}
      volumes:
        - {name: config, configMap: {name: {{ $name }}}}
        {{- if not .Values.persistence.enabled }}
        - {name: state, emptyDir: {sizeLimit: {{ .Values.persistence.size }}}}
        {{- end }}
        {{- with $web.tlsSecret }}
        - {name: web-tls, secret: {secretName: {{ quote . }}}}
        {{- end }}
        {{- with $web.passwordSecret }}
        - {name: web-password, secret: {secretName: {{ quote . }}}}
        {{- end }}
        {{- include "benchd.volumes" . | nindent 8 }}
  {{- if .Values.persistence.enabled }}
  volumeClaimTemplates:
    - metadata: {name: state}
      spec:
        accessModes: [ReadWriteOnce]
        resources: {requests: {storage: {{ .Values.persistence.size }}}}
        {{- with .Values.persistence.storageClass }}
        storageClassName: {{ quote . }}
        {{- end }}
  {{- end }}
{{- else if not .Values.job.url }}
{{- fail "set config for the daemon, or job.url for one run" }}
{{- end }}
