"""Keep libraries from reporting to their makers."""

import os
import sys

_OPT_OUTS = ("HF_HUB_DISABLE_TELEMETRY", "ORT_DISABLE_TELEMETRY", "VLLM_NO_USAGE_STATS")


def turn_off_telemetry() -> None:
    """For this process and its children. A variable that the user has set is left as it is."""
    unset = [name for name in _OPT_OUTS if not os.environ.get(name)]
    os.environ.update(dict.fromkeys(unset, "1"))
    # These two read their variables on import, which the host program may have done.
    if "HF_HUB_DISABLE_TELEMETRY" in unset and "huggingface_hub.constants" in sys.modules:
        vars(sys.modules["huggingface_hub.constants"])["HF_HUB_DISABLE_TELEMETRY"] = True
    if "ORT_DISABLE_TELEMETRY" in unset and "onnxruntime" in sys.modules:
        sys.modules["onnxruntime"].disable_telemetry_events()
