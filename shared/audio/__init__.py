"""From a request's audio to chunks of speech, as 16 kHz mono float32."""

SAMPLE_RATE = 16_000
