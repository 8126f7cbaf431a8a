#!/bin/sh
# The container command for vLLM's official image: install what the image lacks, then serve.
set -e
cd "$(dirname "$0")"
python3 -m pip install --quiet --requirement requirements.txt --requirement requirements-server.txt
exec python3 handler.py --serve
