"""Other makers' Realtime clients, as they are, and `listen` on an endpoint that comes and goes."""

import asyncio
import base64
import contextlib
import json
import socket
import socketserver
import threading

import numpy as np
import openai
import pytest

from endpoint_handlers.cli import main
from endpoint_handlers.live import client, sources
from endpoint_handlers.live.connecting import Connector
from support.audio import ENGLISH, RATE, clip_file, joined, samples, silence, words
from support.gateway import gateway
from support.live import described_server, encoded, kind, only, transcripts
from support.server import wait_until

NAME = "en-conf-onlyperson"
ASLEEP = 503, "Service Unavailable"
PAUSED = 400, "Bad Request: The endpoint is paused, ask a maintainer to restart it"


@pytest.fixture(scope="module")
def server():
    with described_server(UNPACED="1", KEEPALIVE_SECONDS="1") as running:
        yield running


def test_the_agents_sdk_transcribes_a_clip(served, monkeypatch):
    monkeypatch.setenv("OPENAI_AGENTS_DISABLE_TRACING", "1")
    from agents import set_trace_processors, set_tracing_disabled
    from agents.voice import OpenAISTTModel, StreamedAudioInput, STTModelSettings

    set_tracing_disabled(True)
    set_trace_processors([])
    address = f"{served('whisper_vllm').url}/v1"

    async def turns():
        own, audio = openai.AsyncOpenAI(base_url=address, api_key="none"), StreamedAudioInput()
        model = OpenAISTTModel("gpt-4o-transcribe", own)
        session = await model.create_session(audio, STTModelSettings(), False, False)
        await audio.add_audio(np.frombuffer(encoded(joined([NAME], 2)[0], rate=24_000), np.int16))
        await audio.add_audio(None)
        return [turn async for turn in session.transcribe_turns()]

    assert [*map(words, asyncio.run(turns()))] == [words(ENGLISH[NAME])]


@pytest.mark.filterwarnings("ignore::DeprecationWarning")
@pytest.mark.parametrize("name", ["transcription_session", "session"])
def test_a_beta_client(server, name):
    query = {"intent": "transcription"} if name == "transcription_session" else {}
    settings = {"input_audio_format": "g711_ulaw", "input_audio_transcription": {"language": "fr"}}
    settings["turn_detection"] = {"type": "server_vad", "silence_duration_ms": 700}
    audio = base64.b64encode(encoded(joined([NAME], 1)[0], "audio/pcmu", 8000)).decode()
    # Given no such address, this client always takes wss://.
    own = server.openai().copy(websocket_base_url=f"ws{server.url[4:]}/v1")
    with own.beta.realtime.connect(model="whisper-1", extra_query=query) as connection:
        getattr(connection, name).update(session=settings)
        created, updated = connection.recv(), connection.recv()
        connection.input_audio_buffer.append(audio=audio)
        done = next(event for event in connection if event.type.endswith(("completed", "error")))
    assert (created.type, updated.type) == (f"{name}.created", f"{name}.updated")
    assert updated.session.input_audio_format == "g711_ulaw"
    assert updated.session.input_audio_transcription.language == "fr"
    assert updated.session.turn_detection.silence_duration_ms == 700
    assert done.transcript.startswith("priority")


@pytest.mark.long
def test_pings_keep_a_quiet_session_open_through_a_gateway(server):
    with gateway([server.port], 1.8) as url, Connector(url, None, {}, 0).connect() as connection:
        assert kind(json.loads(connection.recv())) == "created"
        with pytest.raises(TimeoutError):
            connection.recv(2.2)


class Platform(socketserver.ThreadingTCPServer):
    """Stands before a server. It gives each of `refusals` once, and then passes bytes on."""

    daemon_threads = True

    def __init__(self, port, *refusals):
        super().__init__(("127.0.0.1", 0), None)
        self.port, self.refusals, self.connections = port, list(refusals), []
        self.url = f"http://127.0.0.1:{self.server_address[1]}"
        threading.Thread(target=self.serve_forever, args=(0.01,), daemon=True).start()

    def __exit__(self, *error):
        self.shutdown()
        super().__exit__(*error)

    def finish_request(self, outer, address):
        self.connections.append(outer)
        if self.refusals:
            status, message = self.refusals.pop(0)
            body = json.dumps({"error": message})
            outer.recv(65_536)
            outer.sendall(
                f"HTTP/1.1 {status} No\r\nContent-Length: {len(body)}\r\n\r\n{body}".encode()
            )
            return
        with socket.create_connection(("127.0.0.1", self.port)) as inner:
            threading.Thread(target=pipe, args=(outer, inner), daemon=True).start()
            pipe(inner, outer)

    def cut(self, *refusals):
        self.refusals += refusals
        self.connections[-1].shutdown(socket.SHUT_RDWR)


def pipe(source, target):
    with contextlib.suppress(OSError):
        while content := source.recv(65_536):
            target.sendall(content)
    with contextlib.suppress(OSError):
        target.shutdown(socket.SHUT_RDWR)


@pytest.mark.parametrize(
    ("refusals", "wait", "status", "said"),
    [
        ([ASLEEP] * 2, 60, 0, "Waiting up to 60 s"),
        ([ASLEEP] * 2, 0, 1, "not ready within --wait"),
        ([ASLEEP, PAUSED], 60, 1, "is paused, and no request wakes it"),
    ],
)
def test_listen_waits_for_a_sleeping_endpoint_only(server, capsys, refusals, wait, status, said):
    with Platform(server.port, *refusals) as platform, pytest.raises(SystemExit) as stopped:
        clip = clip_file("en-all-circuits-busy-now")
        main(["listen", "--url", platform.url, "--wait", str(wait), str(clip)])
    out, err = capsys.readouterr()
    assert (stopped.value.code or 0, out.count("priority")) == (status, 1 - status)
    assert said in err


def heard(url, blocks, show):
    source = sources.AudioSource("pcm", RATE, blocks, lead_seconds=10**6)
    transcription = client.Transcription(source, 500, show)
    transcription.run(Connector(url, None, {}, 30))
    return transcription


def test_listen_sends_the_open_turn_again_and_no_finished_one(server):
    clips = [encoded(joined([name], 1)[0]) for name in ENGLISH]
    whole, events, dropped = [], [], threading.Event()
    heard(server.url, clips, whole.append)

    def speech():
        yield from (clips[0], clips[1][: 2 * RATE])
        wait_until(lambda: transcripts(events) and len(only(events, "speech_started")) == 2)
        platform.cut(ASLEEP)
        dropped.set()
        yield from (clips[1][2 * RATE :], *clips[2:])

    with Platform(server.port) as platform:
        heard(platform.url, speech(), events.append)
    assert dropped.is_set() and len(only(events, "created")) == 2
    lengths = [[e["usage"]["seconds"] for e in only(one, "completed")] for one in (events, whole)]
    assert lengths[0][:4] == pytest.approx(lengths[1][:4], abs=0.2)
    assert len([*filter(None, transcripts(events))]) == len(clips)


def test_listen_keeps_no_silence_and_sends_a_backlog_whole(server):
    events, kept = [], []
    audio = np.concatenate([silence(100), samples(NAME)])

    def show(event):
        events.append(event)
        if kind(event) == "speech_started":
            kept.append(transcription._tape.end - transcription._tape.start)

    source = sources.AudioSource("pcm", RATE, [encoded(audio)], lead_seconds=10**6)
    transcription = client.Transcription(source, 500, show)
    transcription.run(Connector(server.url, None, {}, 0))
    assert only(events, "speech_started")[0]["audio_start_ms"] == pytest.approx(100_000, abs=500)
    assert len(transcripts(events)) == len(only(events, "updated")) == 1
    assert kept[0] < 12 * 2 * RATE


def test_listen_gives_up_on_sessions_that_get_nowhere(server):
    with Platform(server.port) as platform, pytest.raises(client.Failure, match="ended early"):
        never = iter(threading.Event().wait, None)
        heard(platform.url, never, lambda event: kind(event) == "updated" and platform.cut())
