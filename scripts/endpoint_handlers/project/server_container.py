"""The container that runs our server. `deploy` asks for it, and each card describes it."""

START_SCRIPT = "serve.sh"

# Images that need no building. The start script installs what each lacks.
SERVER_IMAGES = {"gpu": "vllm/vllm-openai:v0.35.0", "cpu": "python:3.14-slim"}
SERVER_COMMAND = ["sh", f"/repository/{START_SCRIPT}"]
SERVER_PORT = 8000
SERVER_ENV = {"MODEL_ID": "/repository", "PORT": str(SERVER_PORT)}
