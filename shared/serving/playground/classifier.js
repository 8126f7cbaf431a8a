let letters, sentences;

const request = () => ({ inputs: byId("advert").value, parameters: { split_sentences: true } });

function shade() {
  let position = 0;
  const parts = sentences.flatMap(({ text, start, end, scores }) => {
    const { score } = scores[byId("shade").selectedIndex];
    const mark = element("mark", "", text);
    mark.style.setProperty("--score", score);
    mark.dataset.score = score.toFixed(2);
    const between = letters.slice(position, start).join("");
    position = end;
    return [between, mark];
  });
  byId("result").replaceChildren(...parts);
}

async function run() {
  const sent = request();
  [sentences] = await (await post("", sent)).json();
  letters = Array.from(sent.inputs); // offsets count code points, which string indexes do not
  byId("shade-field").hidden = !sentences.length;
  if (!sentences.length) return "The advert has no sentences.";
  if (!byId("shade").length) {
    byId("shade").append(...sentences[0].scores.map(({ label }) => new Option(label)));
    byId("shade").selectedIndex = byId("shade").length - 1;
  }
  shade();
}

function describe() {
  const headers = needsKey ? `, headers={"Authorization": "Bearer " + ${pythonKey}}` : "";
  showCalls("", curlJson(request()), [
    "import requests",
    "",
    `advert = ${JSON.stringify(request().inputs)}`,
    'body = {"inputs": advert, "parameters": {"split_sentences": True}}',
    `print(requests.post("${base}", json=body${headers}).json())`,
  ]);
}

byId("shade").onchange = shade;
setUp("Score sentences", run, describe);
