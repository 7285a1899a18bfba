#!/bin/sh
# Triton's vLLM backend over gRPC, from a perf_analyzer input file.
#   triton-vllm.sh grpc://host:8001 input.json [more flags, which win]
url=$1 file=$2
shift 2
exec benchd bench "$url" --model vllm_model --dataset "$file" \
  --concurrency 512 --stable 10% --window 15s "$@"
