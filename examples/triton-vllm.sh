#!/bin/sh
# Benchmarks Triton's vLLM backend over gRPC, with prompts from a perf_analyzer input file.
# 512 concurrent users run until three consecutive 15 s windows agree to within 10%.
# Any extra flags override the flags below. Usage:
#   triton-vllm.sh grpc://host:8001 input.json [FLAGS...]
url=$1 file=$2
shift 2
exec benchd bench "$url" --model vllm_model --dataset "$file" \
  --concurrency 512 --stable 10% --window 15s "$@"
