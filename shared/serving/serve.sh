#!/bin/sh
# An endpoint's container command: install what the image lacks, then serve this repo.
# It is written for vLLM's image on a GPU, and for Docker's official python image on a CPU.
set -eu
cd "$(dirname "$0")"
bounds=shared/serving/constraints.txt

install() {
    python3 -m pip install --quiet --no-cache-dir --constraint "$bounds" "$@"
}

lacks_torch() {
    python3 -c 'import importlib.util, sys; sys.exit(bool(importlib.util.find_spec("torch")))'
}

# pip would take torch's CUDA build, which is gigabytes larger. uv can ask for the CPU build.
if grep -Eiq '^torch([^a-z0-9_-]|$)' requirements.txt && lacks_torch; then
    install 'uv>=0.8,<1'
    python3 -m uv pip install --quiet --no-cache --torch-backend cpu \
        --constraint "$bounds" --requirement requirements.txt
fi
install --requirement requirements.txt --requirement requirements-server.txt
# vLLM's image has CUDA 13, for which a folder may need other builds than the default container's.
if [ -f requirements-cuda13.txt ] &&
    python3 -c 'import sys, torch; sys.exit(not (torch.version.cuda or "").startswith("13."))'; then
    install --requirement requirements-cuda13.txt
fi

export INTERFACE="${INTERFACE:-0.0.0.0}"
exec python3 handler.py --serve --weights "${MODEL_ID:-$PWD}"
