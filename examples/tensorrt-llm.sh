#!/bin/sh
# TensorRT-LLM's ensemble over generate_stream, from ShareGPT.
#   tensorrt-llm.sh http://host:8000 sharegpt.json [more flags, which win]
url=$1 file=$2
shift 2
exec benchd bench "$url" --model ensemble --dataset "$file" --rate 7 --requests 100 "$@"
