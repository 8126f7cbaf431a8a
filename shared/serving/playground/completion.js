const route = "v1/completions";
const sliders = [...byId("sliders").querySelectorAll("input")];

function request() {
  const settings = sliders.map(({ name, valueAsNumber }) => [name, valueAsNumber]);
  return { prompt: byId("prompt").value, ...Object.fromEntries(settings) };
}

async function run() {
  const sent = request();
  const response = await post(route, { ...sent, stream: true });
  const sequences = Array.from({ length: sent.n }, () => element("p", "sequence", element("span", "", sent.prompt)));
  byId("result").append(...sequences);
  for await (const { choices } of events(response)) sequences[choices[0].index].append(choices[0].text);
}

function describe() {
  for (const slider of sliders) slider.previousElementSibling.value = slider.value;
  showCalls(route, curlJson(request()), [
    "from openai import OpenAI",
    "",
    openAiClient,
    "reply = client.completions.create(",
    '    model="any",',
    ...Object.entries(request()).map(([name, value]) => `    ${name}=${JSON.stringify(value)},`),
    ")",
    "print(reply.choices[0].text)",
  ]);
}

setUp("Generate", run, describe);
