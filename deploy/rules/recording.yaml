groups:
  - name: benchd-energy
    rules:
      # Ten minutes hold twenty updates of a dcgm-exporter at its usual interval.
      - record: target:benchd_gpu_power_watts:rate10m
        expr: |
          sum without (gpu) (
            benchd_target_gpu_info
            * on (job, instance, gpu) group_left ()
            (rate(benchd_gpu_energy_joules_total[10m]) and benchd_gpu_energy_joules_total)
          )
      - record: target:benchd_gpu_power_above_idle_watts:rate10m
        expr: |
          clamp_min(
            target:benchd_gpu_power_watts:rate10m
            - sum without (gpu) (
              benchd_target_gpu_info * on (job, instance, gpu) group_left () benchd_gpu_idle_power_watts
            ),
            0
          )
          and
          count without (gpu) (benchd_target_gpu_info and on (job, instance, gpu) benchd_gpu_idle_power_watts)
          == count without (gpu) (benchd_target_gpu_info)
      # All the tokens that the target's GPUs made. `basis` says who counted them.
      - record: target:benchd_gpu_output_tokens:rate10m
        expr: |
          sum without (gpu) (
            benchd_target_gpu_info
            * on (job, instance, gpu) group_left (basis)
            (rate(benchd_gpu_output_tokens_total[10m]) and benchd_gpu_output_tokens_total)
          ) > 0
      - record: target:benchd_joules_per_output_token:rate10m
        expr: |
          target:benchd_gpu_power_watts:rate10m
          / ignoring (basis) group_right ()
          target:benchd_gpu_output_tokens:rate10m
      - record: target:benchd_joules_per_output_token_above_idle:rate10m
        expr: |
          target:benchd_gpu_power_above_idle_watts:rate10m
          / ignoring (basis) group_right ()
          target:benchd_gpu_output_tokens:rate10m
      - record: probe:benchd_output_tokens_per_request:rate10m
        expr: |
          rate(benchd_output_tokens_total[10m])
          / ignoring (outcome) (rate(benchd_requests_total{outcome="ok"}[10m]) > 0)
      - record: probe:benchd_joules_per_request:rate10m
        expr: |
          probe:benchd_output_tokens_per_request:rate10m
          * on (job, instance, target) group_left (basis)
          target:benchd_joules_per_output_token:rate10m
      - record: probe:benchd_joules_per_request_above_idle:rate10m
        expr: |
          probe:benchd_output_tokens_per_request:rate10m
          * on (job, instance, target) group_left (basis)
          target:benchd_joules_per_output_token_above_idle:rate10m
