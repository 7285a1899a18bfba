# An Argo Rollouts analysis that stops a rollout whose new pods are worse than the old ones.
# In a blue-green Rollout, name it under strategy.blueGreen:
#
#   prePromotionAnalysis:
#     templates:
#       - templateName: benchd-compare
#     args:
#       - {name: old-url, value: "http://llm-active:8000"}
#       - {name: new-url, value: "http://llm-preview:8000"}
#       - {name: image, value: "registry.example.com/benchd:latest"}
apiVersion: argoproj.io/v1alpha1
kind: AnalysisTemplate
metadata:
  name: benchd-compare
spec:
  args:
    - name: old-url
    - name: new-url
    - name: image  # built from deploy/Dockerfile
  metrics:
    - name: no-worse
      provider:
        job:
          spec:
            # Argo takes any status but 0 as a failure, so an inconclusive comparison aborts too.
            # A retry would give a worse server a second chance to pass.
            backoffLimit: 0
            activeDeadlineSeconds: 900
            template:
              spec:
                restartPolicy: Never
                automountServiceAccountToken: false
                securityContext:
                  runAsNonRoot: true
                  seccompProfile: {type: RuntimeDefault}
                containers:
                  - name: benchd
                    image: "{{args.image}}"
                    args:
                      - compare
                      - "{{args.old-url}}"
                      - "{{args.new-url}}"
                      - --tolerance=10%
                      - --same-answers
                      - --duration=10m
                    terminationMessagePolicy: FallbackToLogsOnError
                    resources:
                      requests: {cpu: "1", memory: 256Mi}
                    securityContext:
                      allowPrivilegeEscalation: false
                      readOnlyRootFilesystem: true
                      capabilities: {drop: [ALL]}
