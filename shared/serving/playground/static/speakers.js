// The transcript's speakers: a field for each one's name, and on each line a list to choose from.
import { byId, element } from "./dom.js";

const NEW_SPEAKER = ""; // the value of each list's last choice
const nameFields = new Map();

export const speakerName = (speaker) => nameFields.get(speaker)?.value.trim() || speaker;

// Pairs of a speaker and the name that was typed for it.
export const typedNames = () => [...nameFields].map(([speaker, input]) => [speaker, input.value]);

const pickers = () => byId("result").querySelectorAll(".speaker");
const choice = (speaker) => new Option(speakerName(speaker), speaker);

function addSpeaker(speaker, name = "") {
  const input = element("input", { placeholder: speaker, value: name, maxLength: 100, autocomplete: "off" });
  const place = nameFields.size;
  input.oninput = () => pickers().forEach((picker) => (picker.options[place].text = speakerName(speaker)));
  nameFields.set(speaker, input);
  for (const picker of pickers()) picker.add(choice(speaker), place);
  byId("speakers").append(element("label", { className: "field" }, `Name of speaker ${speaker}`, input));
  byId("speakers").hidden = false;
  return speaker;
}

const unusedSpeaker = () => [..."ABCDEFGHIJKLMNOPQRSTUVWXYZ"].find((one) => !nameFields.has(one)) ?? `${nameFields.size + 1}`;

export function resetSpeakers(names = []) {
  nameFields.clear();
  byId("speakers").replaceChildren();
  byId("speakers").hidden = true;
  for (const [speaker, name] of names) addSpeaker(speaker, name);
}

export function speakerPicker(speaker, ariaLabel, onPick) {
  if (!nameFields.has(speaker)) addSpeaker(speaker);
  const choices = [...[...nameFields.keys()].map(choice), new Option("New speaker", NEW_SPEAKER)];
  const picker = element("select", { className: "speaker", ariaLabel, autocomplete: "off" }, ...choices);
  picker.value = speaker;
  picker.oninput = () => {
    if (picker.value === NEW_SPEAKER) picker.value = addSpeaker(unusedSpeaker());
    onPick(picker.value);
  };
  return picker;
}
