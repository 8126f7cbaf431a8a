"""Stand-ins that apply each container's rules for a request, and pass it on to our server."""

from support.loopback import Reply, Service, route

_JSON = ("application/json", "application/json; charset=UTF-8")
_AUDIO = tuple(
    f"audio/{name}" for name in ("flac", "x-flac", "wav", "x-wav", "mpeg", "m4a", "ogg", "x-audio")
)


class _InFront(Service):
    def __init__(self, server):
        super().__init__()
        self.server = server

    def pass_on(self, request, query):
        headers = {"Content-Type": request.content_type}
        reply = self.server.http.post("/", content=request.body, params=query, headers=headers)
        return Reply(reply.content, reply.status_code, {"Content-Type": "application/json"})


class DefaultContainer(_InFront):
    @route("POST", "/")
    def predict(self, request):
        if request.content_type not in _JSON + _AUDIO:
            return Reply({"error": f"Content type {request.content_type} not supported"}, 400)
        return self.pass_on(request, request.query)


class HfServe(_InFront):
    @route("POST", "/")
    def predict(self, request):
        if request.content_type not in _JSON:
            return Reply(b"Internal Server Error", 500)
        return self.pass_on(request, {})
