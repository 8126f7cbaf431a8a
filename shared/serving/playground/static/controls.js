// Builds a control from an option's schema, and reads the values back.
import { element } from "./dom.js";
import { addLabel } from "./labels.js";

const labelled = (label, input) => element("label", { className: "field" }, label, input);

function checkbox({ name, label, schema, start }) {
  const input = element("input", { name, type: "checkbox", checked: start ?? schema.default });
  const read = () => (input.checked === Boolean(schema.default) ? undefined : input.checked);
  return { field: element("label", { className: "check" }, input, label), read };
}

// `choices` are pairs of a label and a value.
function select({ name, label, schema, choices = schema.enum.map((one) => [one, one]) }) {
  const usual = schema.default ?? "";
  if (!choices.some(([, value]) => value === usual)) choices = [["", usual], ...choices];
  const options = choices.map(([text, value]) => new Option(text, value, value === usual, value === usual));
  const input = element("select", { name }, ...options);
  return { field: labelled(label, input), read: () => (input.value === usual ? undefined : input.value) };
}

function text({ name, label, schema, hint }) {
  const input = element("input", { name, placeholder: hint || (schema.default ?? "") });
  if (schema.maxLength) input.maxLength = schema.maxLength;
  return { field: labelled(label, input), read: () => input.value || undefined };
}

// The box takes all that the server does, and its slider covers the usual range.
function withSlider(field, box, { label, schema, slider: [min, highest, step] }) {
  const max = Math.min(highest, schema.maximum ?? Infinity);
  const slider = element("input", { type: "range", min, max, step, ariaLabel: `${label} slider`, autocomplete: "off" });
  const follow = () => (slider.value = box.value || box.placeholder);
  slider.oninput = () => (box.value = slider.value);
  box.addEventListener("input", follow);
  addEventListener("pageshow", follow); // Back restores the box
  follow();
  return element("div", { className: "slider" }, field, slider);
}

function number(control) {
  const { name, label, schema, start } = control;
  const max = Math.min(schema.maximum ?? Infinity, Number.MAX_SAFE_INTEGER);
  const input = element("input", { name, type: "number", min: schema.minimum ?? "", max });
  input.step = schema.type === "integer" ? 1 : "any";
  input.placeholder = schema.default ?? "";
  input.defaultValue = start === null ? "" : Math.min(start, max);
  const field = labelled(label, input);
  const read = () => (input.value === "" ? undefined : input.valueAsNumber);
  return { field: control.slider ? withSlider(field, input, control) : field, read };
}

function build(control) {
  if (control.choices || control.schema.enum) return select(control);
  return { boolean: checkbox, integer: number, number, string: text }[control.schema.type](control);
}

// Gives a function that reads the options which are set. One that is blank is left to the server.
export function addControls(controls, main, more = main) {
  const readers = controls.map((control) => {
    const { field, read } = build(control);
    addLabel(control.name, control.label);
    (control.main ? main : more).append(field);
    return [control.name, read];
  });
  return () => Object.fromEntries(readers.map(([name, read]) => [name, read()]).filter(([, value]) => value !== undefined));
}

// Gives a function to call before each run. The seed stays in its box, so the run can be repeated.
export function addFreshSeeds(box) {
  if (!box) return () => {};
  const fresh = element("input", { name: "fresh_seed", type: "checkbox", checked: true });
  box.parentElement.after(element("label", { className: "check" }, fresh, "New seed for each run"));
  box.required = true;
  box.oninput = () => (fresh.checked &&= document.activeElement !== box); // a typed seed is kept
  const draw = () => fresh.checked && (box.value = Math.floor(Math.random() * 1e6));
  draw();
  return draw;
}
