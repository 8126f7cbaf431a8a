"""Print each token's log-probability, and the perplexity: python score_text.py URL TEXT"""

import math
import sys

from openai import OpenAI

client = OpenAI(base_url=f"{sys.argv[1]}/v1", api_key="none")
reply = client.completions.create(
    model="any", prompt=sys.argv[2], echo=True, max_tokens=0, logprobs=0
)
found = reply.choices[0].logprobs
for token, logprob in zip(found.tokens, found.token_logprobs, strict=True):
    print(repr(token), logprob and round(logprob, 2))
scores = found.token_logprobs[1:]
print("Perplexity:", round(math.exp(-sum(scores) / len(scores)), 1))
