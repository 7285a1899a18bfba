alarm: {block: 1s, learning: 20s}
targets:
  - name: llama
    url: http://127.0.0.1:18080
    probes:
      - {name: short, interval: 700ms, input_tokens: 40, output_tokens: 4}
  - name: sim
    group: pool
    url: http://127.0.0.1:18000
    energy: {source: "http://127.0.0.1:18000/dcgm/metrics", idle_watts: 60}
    probes:
      - {name: steady, rate: 4, arrival: steady, output_tokens: 4}
      - {name: dataset, interval: 500ms, dataset: prompts.jsonl}
