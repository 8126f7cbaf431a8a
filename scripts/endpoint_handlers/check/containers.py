"""What is known of the containers that run a handler. Any of them may be the one you get."""

PINNED = {
    "the 2025 default container": {
        "accelerate": "1.6.0",
        "diffusers": "0.33.1",
        "huggingface-hub": "0.30.2",
        "peft": "0.15.1",
        "sentence-transformers": "4.0.2",
        "torch": "2.5.1",
        "transformers": "4.51.3",
    },
    "the 2026 default container": {
        "huggingface-hub": "1.24.0",
        "peft": "0.19.1",
        "torch": "2.6.0",
        "transformers": "5.14.1",
    },
    "hf-serve": {"torch": "2.13.0"},
}

# They have these too, at whichever version was current when the image was built.
UNPINNED = frozenset(
    {
        *("einops", "jinja2", "librosa", "numpy", "orjson", "packaging", "pandas", "pillow"),
        *("pyyaml", "regex", "requests", "safetensors", "scikit-learn", "scipy", "soundfile"),
        *("starlette", "tokenizers", "torchaudio", "tqdm", "uvicorn"),
    }
)

# Packages whose own requirements replace one of the container's.
DISRUPTIVE = {
    "fastapi": "starlette",
    "optimum-onnx": "transformers",
    "vllm": "torch and transformers",
}
DISRUPTIVE_EXTRAS = {"optimum": "transformers"}

# From this version it needs CUDA 13. The containers have CUDA 12.
FIRST_ONNXRUNTIME_FOR_CUDA_13 = "1.27.0"

# Modules of the containers' servers, and of packages that are not named as their module is.
MODULES = frozenset(
    {"huggingface_inference_toolkit", "hf_serve", "fastapi", "vllm", "PIL", "sklearn", "yaml"}
    | {name.replace("-", "_") for pins in PINNED.values() for name in pins}
    | UNPINNED
)

# The default container leaves these out when it downloads a repo, code included.
SKIPPED = (
    *("*onnx*", "*openvino*", "tf*", "flax*", "rust*", "pytorch*"),
    *("*ckpt", "*tflite", "*mlmodel", "*tar.gz"),
)

PLATFORM = {
    "os_name": "posix",
    "platform_machine": "x86_64",
    "platform_system": "Linux",
    "python_full_version": "3.11.0",
    "python_version": "3.11",
    "sys_platform": "linux",
}
