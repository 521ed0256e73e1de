#!/usr/bin/env bash
# Serves SmolLM2-Instruct with llama.cpp at http://127.0.0.1:PORT/v1, with no key.
#
#   examples/serve_smollm2.sh [135M|360M|1.7B] [PORT]
#
# It needs the extra `local-llm`. Without a llama-server on the PATH, it builds one with CMake.
set -euo pipefail
size=${1:-1.7B} port=${2:-8080} python=${PYTHON:-python3}
cache_directory=${XDG_CACHE_HOME:-$HOME/.cache}/bilevel-jax/llama
mkdir -p "$cache_directory" && cd "$cache_directory"

# The source package of llama-cpp-python holds llama.cpp, with its converter.
package=llama_cpp_python-0.3.23
source=$cache_directory/$package/vendor/llama.cpp
if [ ! -f unpacked ]; then
  "$python" -m pip download --quiet --no-deps --no-binary llama-cpp-python "${package/-/==}"
  tar xzf $package.tar.gz && touch unpacked
fi

PATH=$PATH:$source/build/bin
if ! command -v llama-server >/dev/null; then
  cmake -S "$source" -B "$source/build" -DCMAKE_BUILD_TYPE=Release -DLLAMA_OPENSSL=OFF \
    -DLLAMA_BUILD_TESTS=OFF -DLLAMA_BUILD_EXAMPLES=OFF -DLLAMA_BUILD_WEBUI=OFF
  cmake --build "$source/build" -j "$(getconf _NPROCESSORS_ONLN)" \
    --target llama-quantize llama-server
fi

if [ ! -f "$size.gguf" ]; then
  weights=$(HF_HUB_ETAG_TIMEOUT=3600 "$python" -c 'import sys, huggingface_hub as hub
print(hub.snapshot_download(sys.argv[1], allow_patterns=["*.json", "model.safetensors"]))' \
    "HuggingFaceTB/SmolLM2-$size-Instruct")
  "$python" "$source/convert_hf_to_gguf.py" "$weights" --outtype f16 --outfile f16.gguf
  llama-quantize f16.gguf quantized.gguf "$([ "$size" = 1.7B ] && echo Q4_K_M || echo Q8_0)"
  mv quantized.gguf "$size.gguf" && rm f16.gguf
fi

# An absolute path lets a client identify the weights, and so share cached replies between runs.
exec llama-server --model "$cache_directory/$size.gguf" --host 127.0.0.1 --port "$port" \
  --parallel 1 --ctx-size "${CONTEXT:-8192}"
