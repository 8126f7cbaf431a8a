"""A stand-in for the Inference Endpoints API, and for the endpoints that it starts."""

from support.hub import WRITE_TOKEN
from support.loopback import Refusal, Reply, Service, route

_ENDPOINT = r"/v2/endpoint/(?P<name>[\w-]+/[\w-]+)"


def _hardware(kind, count, price, gigabytes, regions=("us", "eu")):
    on_gpu = kind.startswith("nvidia")
    return {
        "accelerator": "gpu" if on_gpu else "cpu",
        "instanceType": kind,
        "instanceSize": f"x{count}",
        "architecture": kind,
        "numAccelerators": count,
        "numCpus": count,
        "memoryGb": 30 if on_gpu else gigabytes,
        "gpuMemoryGb": gigabytes if on_gpu else None,
        "pricePerHour": price,
        "geoRegions": [
            {
                "geoRegionName": one,
                "computeStatus": "available" if one in regions else "not_available",
            }
            for one in ("us", "eu")
        ],
        "deprecated": kind == "intel-icl",
        "reserved": False,
        "quota": {"maxAccelerators": 8 if on_gpu else 64, "usedAccelerators": 0},
    }


HARDWARE = [
    *(_hardware("intel-spr", count, 0.033 * count, 2 * count) for count in (1, 2, 4, 8)),
    _hardware("intel-icl", 1, 0.032, 2),
    _hardware("nvidia-t4", 1, 0.5, 16),
    _hardware("nvidia-t4", 4, 3, 64),
    _hardware("nvidia-l4", 1, 0.8, 24, ["us"]),
    _hardware("nvidia-l4", 4, 3.8, 96, ["us"]),
]


def _merge(settings, changes):
    for key, value in changes.items():
        if isinstance(value, dict) and key not in ("env", "secrets", "measure", "image"):
            _merge(settings.setdefault(key, {}), value)
        else:
            settings[key] = value


class Endpoints(Service):
    def __init__(self):
        super().__init__()
        self.address = f"{self.url}/run"  # of every endpoint
        self.settings = {}
        self.updates = []
        self.samples = []
        self.reply = Reply({"label": "positive", "score": 0.95})
        # Each look at an endpoint that is starting shows the next state. The last one lasts.
        self.start_up = ["pending", "initializing", "running"]
        self.states = []

    def _find(self, request, name):
        if request.token != WRITE_TOKEN:
            raise Refusal(403, "Missing the permission inference.endpoints.write")
        if name not in self.settings:
            raise Refusal(404, "Not found")
        return self.settings[name]

    def _describe(self, name):
        state = self.states.pop(0) if len(self.states) > 1 else self.states[0]
        time = "2026-01-01T00:00:00.000Z"
        status = {"state": state, "createdAt": time, "updatedAt": time, "url": self.address}
        if state in ("failed", "updateFailed"):
            status["errorMessage"] = "Exit code: 3. Reason: out of memory"
        model = self.settings[name]["model"]
        model = model | {"secrets": dict.fromkeys(model.get("secrets", ()))}
        return self.settings[name] | {"model": model, "status": status, "healthRoute": "/health"}

    def _start(self, name):
        self.states = list(self.start_up)
        return self._describe(name)

    @route("GET", r"/v2/compute/[\w-]+")
    def hardware(self, request):
        return {"computes": HARDWARE}

    @route("GET", _ENDPOINT)
    def get(self, request, name):
        self._find(request, name)
        return self._describe(name)

    @route("POST", r"/v2/endpoint/(?P<namespace>[\w-]+)")
    def create(self, request, namespace):
        name = f"{namespace}/{request.json['name']}"
        self.settings[name] = request.json
        return self._start(name)

    @route("PUT", _ENDPOINT)
    def update(self, request, name):
        _merge(self._find(request, name), request.json)
        self.updates.append(request.json)
        return self._describe(name) if self.states == ["paused"] else self._start(name)

    @route("POST", f"{_ENDPOINT}/resume")
    def resume(self, request, name):
        self._find(request, name)
        return self._start(name)

    @route("GET", "/run/health")
    def health(self, request):
        if self.states == ["scaledToZero"]:
            self.states = list(self.start_up)
        return Reply(b"Ok", 200 if self.states == ["running"] else 503)

    @route("POST", "/run")
    def infer(self, request):
        if request.token != WRITE_TOKEN:
            raise Refusal(401, "No token")
        self.samples.append(request.json)
        return self.reply
