# Measures joules per request for LLaVA on TGI, at every combination of request rate, batch limit
# and GPU power limit. Setting a power limit needs root. Run it with:
#   benchd sweep tgi-energy.yaml --json tgi.json
server:
  preset: tgi
  image: ghcr.io/huggingface/text-generation-inference:latest
  model: llava-hf/llava-v1.6-mistral-7b-hf
  gpus: [0]
settings: {batch_limit: [32, 128]}
power_limit: [250, 400]
rate: [1, 4, 8]
probe: {dataset: llava_instruct_150k.json, image_folder: train2017}
level: {warmup: 20s, duration: 2m}
