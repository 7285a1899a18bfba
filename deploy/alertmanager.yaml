# An example Alertmanager configuration for benchd's alert rules: Prometheus evaluates the rules,
# and Alertmanager delivers the alerts.
# Replace the two placeholder webhooks under `receivers` with your own receivers.
templates: [alertmanager-slack.tmpl] # beside this file

route:
  receiver: warnings
  # alertname is left out, so that all alerts about one target arrive as one notification.
  group_by: [job, instance, target]
  group_wait: 30s
  group_interval: 5m
  repeat_interval: 4h
  routes:
    # When a daemon is stuck, all of its probes stop reporting at once. Page once per daemon.
    - matchers: ['alertname =~ "Benchd(Probe)?Silent"']
      receiver: pages
      group_by: [job, instance]
    # Notify once per group of replicas, so that a bad deploy is one incident however many pods
    # it affects.
    - matchers: ['group != ""']
      group_by: [job, group]
      routes:
        - matchers: ['severity = "critical"']
          receiver: pages
    - matchers: ['severity = "critical"']
      receiver: pages

inhibit_rules:
  # A critical alert about a target suppresses the warnings about that target.
  - source_matchers: ['alertname =~ "Benchd.+"', 'severity = "critical"', 'target != ""']
    target_matchers: ['alertname =~ "Benchd.+"', 'severity = "warning"']
    equal: [job, instance, target]
  # While a target is down, do not also report that its probes are silent.
  - source_matchers: ['alertname = "BenchdTargetDown"']
    target_matchers: ['alertname = "BenchdProbeSilent"']
    equal: [job, instance, target]
  # When a daemon has stopped reporting, its other alerts are based on stale data.
  - source_matchers: ['alertname = "BenchdSilent"']
    target_matchers: ['alertname =~ "Benchd.+"', 'alertname != "BenchdSilent"']
    equal: [job, instance]

receivers:
  - name: pages
    webhook_configs: [{url: "http://127.0.0.1:5001/pages", send_resolved: true}]
  - name: warnings
    webhook_configs: [{url: "http://127.0.0.1:5001/warnings", send_resolved: true}]
  # For Slack, give a receiver these slack_configs, or route to this one.
  - name: slack
    slack_configs:
      - api_url_file: /etc/alertmanager/slack-url # it holds the URL of an incoming webhook
        send_resolved: true
        title: '{{ template "benchd.slack.title" . }}'
        fallback: '{{ template "benchd.slack.title" . }}'
        color: '{{ template "benchd.slack.color" . }}'
        text: '{{ template "benchd.slack.text" . }}'
