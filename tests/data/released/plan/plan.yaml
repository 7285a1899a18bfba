server:
  preset: llamacpp
  image: benchd-test/llamacpp:1
  model_path: model.gguf
  mounts: [{source: llamacpp, target: /opt/llamacpp}]
  host_network: true
  args: ["-t", "1"]
  env: {LEVEL: "1"}
settings: {batch_limit: [2]}
concurrency: [1, 2]
probe: {input_tokens: 40, output_tokens: 4, slo: {ttft: 5s}, expect: {length: true}}
level: {duration: 3s}
