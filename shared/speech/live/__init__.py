"""Live transcription: the transcription part of OpenAI's Realtime protocol, without the socket."""
