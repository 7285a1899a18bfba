rule_files: [recording.yaml]
tests:
  - name: two targets share a GPU of 300 W that makes 100 tokens a second
    interval: 1m
    input_series:
      - {series: 'benchd_gpu_energy_joules_total{gpu="a"}', values: 0+18000x20}
      - {series: 'benchd_gpu_idle_power_watts{gpu="a"}', values: 100x20}
      - {series: 'benchd_gpu_output_tokens_total{gpu="a",basis="server"}', values: 0+6000x20}
      - {series: 'benchd_target_gpu_info{target="x",team="s",gpu="a"}', values: 1x20}
      - {series: 'benchd_target_gpu_info{target="y",gpu="a"}', values: 1x20}
      - {series: 'benchd_output_tokens_total{target="x",team="s",probe="p"}', values: 0+480x20}
      - {series: 'benchd_requests_total{target="x",team="s",probe="p",outcome="ok"}', values: 0+30x20}
    promql_expr_test:
      - expr: target:benchd_joules_per_output_token:rate10m + 0
        eval_time: 15m
        exp_samples:
          - {labels: '{target="x",team="s",basis="server"}', value: 3}
          - {labels: '{target="y",basis="server"}', value: 3}
      - expr: probe:benchd_joules_per_request:rate10m + 0
        eval_time: 15m
        exp_samples: [{labels: '{target="x",team="s",probe="p",basis="server"}', value: 48}]
      - expr: probe:benchd_joules_per_request_above_idle:rate10m + 0
        eval_time: 15m
        exp_samples: [{labels: '{target="x",team="s",probe="p",basis="server"}', value: 32}]

  - name: what is not known is absent
    interval: 1m
    input_series:
      - {series: 'benchd_gpu_energy_joules_total{gpu="a"}', values: 0+18000x20}
      - {series: 'benchd_gpu_energy_joules_total{gpu="b"}', values: 0+18000x20}
      - {series: 'benchd_gpu_idle_power_watts{gpu="a"}', values: 100x20}
      - {series: 'benchd_gpu_output_tokens_total{gpu="a",basis="probes"}', values: 0x20}
      - {series: 'benchd_target_gpu_info{target="x",gpu="a"}', values: 1x20}
      - {series: 'benchd_target_gpu_info{target="x",gpu="b"}', values: 1x20}
    promql_expr_test:
      - {expr: "target:benchd_joules_per_output_token:rate10m", eval_time: 15m, exp_samples: []}
      - {expr: "target:benchd_gpu_power_above_idle_watts:rate10m", eval_time: 15m, exp_samples: []}

  - name: a GPU that is lost takes both its energy and its tokens out
    interval: 1m
    input_series:
      - {series: 'benchd_gpu_energy_joules_total{gpu="a"}', values: 0+18000x20}
      - {series: 'benchd_gpu_energy_joules_total{gpu="b"}', values: 0+18000x12 stale}
      - {series: 'benchd_gpu_output_tokens_total{gpu="a",basis="server"}', values: 0+6000x20}
      - {series: 'benchd_gpu_output_tokens_total{gpu="b",basis="server"}', values: 0+6000x12 stale}
      - {series: 'benchd_target_gpu_info{target="x",gpu="a"}', values: 1x20}
      - {series: 'benchd_target_gpu_info{target="x",gpu="b"}', values: 1x20}
    promql_expr_test:
      - expr: target:benchd_joules_per_output_token:rate10m + 0
        eval_time: 15m
        exp_samples: [{labels: '{target="x",basis="server"}', value: 3}]
