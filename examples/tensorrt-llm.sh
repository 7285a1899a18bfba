#!/bin/sh
# Benchmarks a TensorRT-LLM ensemble on Triton over HTTP, with prompts from a ShareGPT file:
# 100 requests at 7 per second. Any extra flags override the flags below. Usage:
#   tensorrt-llm.sh http://host:8000 sharegpt.json [FLAGS...]
url=$1 file=$2
shift 2
exec benchd bench "$url" --model ensemble --dataset "$file" --rate 7 --requests 100 "$@"
