# Build from the staged or published repo. The weights are mounted at /repository.
FROM vllm/vllm-openai:v0.35.0
WORKDIR /app
COPY requirements*.txt ./
RUN python3 -m pip install --no-cache-dir -r requirements.txt -r requirements-server.txt
COPY *.py endpoint.toml ./
COPY shared shared
COPY vllm_whisper vllm_whisper
ENV ENGINE=vllm MODEL_ID=/repository INTERFACE=0.0.0.0 PORT=8000 VLLM_NO_USAGE_STATS=1
EXPOSE 8000
ENTRYPOINT ["python3", "handler.py", "--serve"]
