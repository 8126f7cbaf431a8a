"""The container that runs our server. `deploy` asks for it, and each card describes it."""

from typing import Any

START_SCRIPT = "serve.sh"

# Images that need no building. The start script installs what each lacks.
SERVER_IMAGES = {"gpu": "vllm/vllm-openai:v0.35.0", "cpu": "python:3.14-slim"}
SERVER_COMMAND = ["sh", f"/repository/{START_SCRIPT}"]
SERVER_PORT = 8000
SERVER_ENV = {"MODEL_ID": "/repository", "PORT": str(SERVER_PORT)}

STEPS_MARK = "<!-- steps to deploy -->"

_STEPS = """\
1. On this repo's page, choose **Deploy**, then **Inference Endpoints**.
2. Choose an instance, such as `{instance}`, and keep the access **Private**.
3. {container}
4. Add any settings as environment variables, and create the endpoint.

The default container finds `handler.py`, and takes one request at a time. This repo's own server \
batches across requests, streams, and adds a playground and metrics. For that, run \
`endpoint-handlers deploy {name} --server`, or choose a **Custom** container with these fields:

| Field | Value |
|---|---|
| Image | `{gpu}` on a GPU, or `{cpu}` on a CPU |
| Command | `{command}`, which installs what the image lacks at each start |
| Port | `{port}` |
| Health route | `/health` |
| Environment | {variables} |"""


def _listed(variables: dict[str, Any]) -> str:
    return ", ".join(f"`{name}={value}`" for name, value in variables.items())


def steps_to_deploy(name: str, deploy: dict[str, Any]) -> str:
    """What takes the place of STEPS_MARK in a card. `deploy` is that table of endpoint.toml."""
    variables = _listed(deploy.get("env", {}) | SERVER_ENV)
    if on_gpu := _listed(deploy.get("gpu_env", {})):
        variables += f", and on a GPU {on_gpu}"
    own = deploy.get("server")
    return _STEPS.format(
        name=name,
        instance=f"{deploy.get('instance_type', 'intel-spr')} {deploy.get('instance_size', 'x1')}",
        container="Choose the **Custom** container below."
        if own
        else "Keep the default container.",
        command=" ".join(SERVER_COMMAND),
        port=SERVER_PORT,
        variables=variables,
        **SERVER_IMAGES,
    )
