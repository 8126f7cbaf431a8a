"""Speak to a real model through OpenAI's own client."""

import json
import threading
import time

from support.live import COMMIT, append, encoded, only, transcripts, update, validated

RATES = {"audio/pcm": 24_000, "audio/pcmu": 8000, "audio/pcma": 8000}


def speak(server, clips, name="audio/pcm", *, commits=False, paced=True, **transcription):
    """The events for clips that are each one turn. Without `commits`, each must end in a pause."""
    size = RATES[name] // 10 * (2 if name == "audio/pcm" else 1)
    detection = None if commits else {"type": "server_vad"}
    with server.openai().realtime.connect(model="whisper-1") as connection:
        connection.send(
            update(format={"type": name}, turn_detection=detection, transcription=transcription)
        )

        def talk():
            for clip in clips:
                content = encoded(clip, name, RATES[name])
                for start in range(0, len(content), size):
                    time.sleep(0.1 * paced)
                    connection.send(append(content[start : start + size]))
                if commits:
                    connection.send(COMMIT)

        talker, events = threading.Thread(target=talk), []
        talker.start()
        while len(transcripts(events)) < len(clips):
            events.append(validated(json.loads(connection.recv_bytes())))
            assert not only(events, "error") + only(events, "failed"), events[-1]
        talker.join()
    return events
