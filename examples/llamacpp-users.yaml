# Measures llama.cpp's throughput with 1 to 16 concurrent users, and compares it with ideal scaling.
# Each row gives the server one slot and 1,024 tokens of context per user. Run it with:
#   benchd sweep llamacpp-users.yaml --json users.json
server:
  preset: llamacpp
  image: ghcr.io/ggml-org/llama.cpp:server
  model_path: model.gguf
rows:
  - {concurrency: 1, settings: {parallel: 1, ctx-size: 1024}}
  - {concurrency: 2, settings: {parallel: 2, ctx-size: 2048}}
  - {concurrency: 4, settings: {parallel: 4, ctx-size: 4096}}
  - {concurrency: 8, settings: {parallel: 8, ctx-size: 8192}}
  - {concurrency: 16, settings: {parallel: 16, ctx-size: 16384}}
probe: {input_tokens: 128, output_tokens: 128}
level: {warmup: 10s, duration: 1m}
