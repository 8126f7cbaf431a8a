// Copies and downloads the transcript on screen. The server lays it out, and runs no model.
import { post } from "./api.js";
import { addControls } from "./controls.js";
import { byId, config, copy, download, onClick } from "./dom.js";
import { editedTranscript, transcriptName } from "./transcript.js";

const layout = addControls(config.layout, byId("layout"));

function render(extension) {
  const format = extension === "txt" ? { response_format: "text" } : { response_format: extension, ...layout() };
  return post("render", { ...editedTranscript(), ...format });
}

onClick(byId("copy"), () => copy(byId("copy"), render("txt")));
for (const button of byId("exports").querySelectorAll("button[value]")) {
  onClick(button, async () => download(`${transcriptName()}.${button.value}`, await render(button.value)));
}
