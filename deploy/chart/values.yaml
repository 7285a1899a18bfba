# Required. Build the image from deploy/Dockerfile and push it to a registry that the cluster can
# pull from.
image: ""
imagePullPolicy: IfNotPresent
imagePullSecrets: []

# The contents of benchd's configuration file (see docs/configuration.md). The chart deploys the
# daemon only if this is set. The daemon reloads the configuration when it changes.
config: {}
# Extra flags for `benchd run`, such as --records=/var/lib/benchd/records.jsonl. Records take up to
# 1 GiB, so with that flag, raise persistence.size or set --records-limit.
flags: []
# The number of daemon pods. Targets are divided among the pods by a hash of the target's group, or
# of its name if it has no group.
shards: 1

# The web port, which serves the status page and /metrics.
web:
  tlsSecret: "" # to serve TLS: the name of a Secret with the keys tls.crt and tls.key
  passwordSecret: "" # to require a password: the name of a Secret with the key `password`
  # The URL at which people reach the status page, for the links in notifications. $(SHARD) becomes
  # the pod's index, as in https://benchd-$(SHARD).example.org. Default: the pod's own DNS name.
  externalUrl: ""

# A persistent volume for the latency baselines and the history. Without the volume, the daemon loses
# both whenever its pod is replaced.
persistence:
  enabled: true
  size: 1Gi
  storageClass: ""

# There is deliberately no CPU limit. Once a container has used its CPU quota, the kernel suspends
# it for the rest of the 100 ms period, even on an idle node. benchd would then send and read
# requests late, and lose some of their latencies.
resources:
  requests: {cpu: 100m, memory: 128Mi}
  limits: {memory: 512Mi}

# The ServiceMonitor and the PrometheusRule need the Prometheus Operator. Set `labels` to match the
# selectors of your Prometheus.
serviceMonitor:
  enabled: false
  labels: {}
  interval: 15s
  # Used only with web.tlsSecret. By default, Prometheus trusts the ca.crt in that Secret and
  # expects a certificate for SERVICE.NAMESPACE.svc.
  tlsConfig: {}
prometheusRule:
  enabled: false
  labels: {}
  # Put before the runbook link of each alert: the URL of your copy of the repository, ending in /.
  runbookPrefix: ""

# Installs the dashboards as ConfigMaps, for Grafana's dashboard sidecar to load.
dashboards:
  enabled: false
  labels: {grafana_dashboard: "1"}

# A Job that runs `benchd bench` once, with the load split over several pods. While `url` is set,
# the Job runs at every install and upgrade.
job:
  url: ""
  flags: [] # flags for the whole run; --rate=2000 is the total rate of all pods
  parts: 2 # the number of pods
  # All pods start their load this long after Helm renders the chart, by the clock of the machine
  # that runs Helm. Every pod must be running by then.
  startDelaySeconds: 120
  resources:
    requests: {cpu: "1", memory: 256Mi} # with --workers=N, ask for N + 1 cores and more memory
    limits: {memory: 1Gi}

# The remaining values apply to the pods of both the daemon and the Job.
env: []
secrets: [] # names of Secrets to mount; each key becomes the file /secrets/NAME/KEY
volumes: []
volumeMounts: []
podLabels: {}
podAnnotations: {}
nodeSelector: {}
tolerations: []
affinity: {}
priorityClassName: ""
podSecurityContext:
  runAsNonRoot: true
  runAsUser: 10001
  runAsGroup: 10001
  fsGroup: 10001
  # With the default policy, every pod start would make the daemon's token file group-readable.
  fsGroupChangePolicy: OnRootMismatch
  seccompProfile: {type: RuntimeDefault}
