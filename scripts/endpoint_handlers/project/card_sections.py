"""What several cards say alike. A card has a mark, such as `<!-- steps to deploy -->`, for each."""

from typing import Any

from endpoint_handlers.project.folders import Folder
from endpoint_handlers.project.server_container import (
    SERVER_COMMAND,
    SERVER_ENV,
    SERVER_IMAGES,
    SERVER_PORT,
)

_STEPS = """\
1. On this repo's page, choose **Deploy**, then **Inference Endpoints**.
2. Choose an instance, such as `{instance}`, and keep the access **Private**.
3. {container}
4. Add any settings as environment variables, and create the endpoint.

The default container finds `handler.py`, and takes one request at a time. It may be hf-serve, \
which takes only JSON, ignores the query string and logs request bodies. This repo's own server \
batches across requests, streams, and adds a playground and metrics. For that, run \
`endpoint-handlers deploy {name} --server`, or choose a **Custom** container with these fields:

| Field | Value |
|---|---|
| Image | `{gpu}` on a GPU, or `{cpu}` on a CPU |
| Command | `{command}`, which installs what the image lacks at each start |
| Port | `{port}` |
| Health route | `/health` |
| Environment | {variables} |

To try it on your own machine, install `requirements.txt` and run `python handler.py`, which \
answers a sample, or a file or text that you name. Small weights stand in if the repo has none, \
and `--weights` names others. `--serve` also needs `requirements-server.txt`."""

_AUDIO = """\
`inputs` is base64 audio or video in any common format, `{{"raw": [...], "sampling_rate": 44100}}` \
or a list of these. Paths and URLs are never opened. Silence gives empty text, and a reply that a \
token limit cut short has `"truncated": true`. These two calls work in every container:

```sh
printf '{{"inputs": "%s"}}' "$(base64 < {sample} | tr -d '\\n')" |
  curl "$URL" -H "Authorization: Bearer $HF_TOKEN" -H "Content-Type: application/json" -d @-
```

```python
import os
from huggingface_hub import InferenceClient

# Always give an extra_body. Without one, it sends some formats as a type that containers refuse.
reply = InferenceClient(os.environ["URL"]).automatic_speech_recognition(
    "{sample}", extra_body={{"return_timestamps": True}}
)
print(reply.text, reply.chunks)
```

Except in hf-serve, a file in any format can also be the body, as `audio/flac`, with the \
parameters in the query string."""

_SPEECH_PARAMETERS = """\
| `speakers` | `false` | Label who speaks. `num_speakers`, `min_speakers`, `max_speakers`, and \
`known_speaker_names` with `known_speaker_references`, say more |
| `channels` | `mix` | `separate` transcribes each channel as a speaker, for a recorded call |
| `audio_track` | the default one | An index among the file's audio tracks |"""

_WHISPER_PARAMETERS = """\
| `prompt` | | Text that steers spelling and style. Its last 223 tokens are used |
| `keywords` | | A list of names and terms to favour. `hotwords` takes them as one string |
| `multilingual` | | `false` keeps one language. `true` detects and labels that of each utterance |
| `languages` | all | The candidates for detection |"""

_SETTINGS = """\
| `DEVICE` | `auto` | `cpu`, `cuda` or `cuda:N` |
| `DTYPE` | `auto` | That is 8 bits on a CPU, and half precision on a GPU. `float32` gives the \
reference's results. Also `bfloat16`, `float16`, or `int8` on a CPU |
| `THREADS` | the CPU quota | Threads that compute |
| `STRICT_PARAMETERS` | `0` | Refuse unknown parameters, which otherwise log a warning |
| `LOG_LEVEL` | `INFO` | Audio and text are never logged |"""


def _listed(variables: dict[str, Any]) -> str:
    return ", ".join(f"`{name}={value}`" for name, value in variables.items())


def _steps_to_deploy(name: str, deploy: dict[str, Any]) -> str:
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


def with_sections(text: str, folder: Folder) -> str:
    sections = {
        "steps to deploy": _steps_to_deploy(folder.name, folder.table("deploy")),
        "sending audio": _AUDIO.format(sample=folder.table("smoke").get("audio")),
        "speech parameters": _SPEECH_PARAMETERS,
        "Whisper's parameters": _WHISPER_PARAMETERS,
        "shared settings": _SETTINGS,
    }
    for name, section in sections.items():
        text = text.replace(f"<!-- {name} -->", section)
    return text
