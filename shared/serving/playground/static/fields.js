// What the user has put in the page's named fields. The API key has no name, so it is never stored.
import { byId } from "./dom.js";

const named = () => [...document.querySelectorAll("main [name]")];
const property = (field) => (field.type === "checkbox" ? "checked" : "value");

export const readFields = () => Object.fromEntries(named().map((field) => [field.name, field[property(field)]]));

// A field that `values` lacks, or whose choice the model no longer offers, gets its `initial` value.
export function restoreFields(values, initial) {
  for (const field of named()) {
    const usual = initial[field.name];
    field[property(field)] = values[field.name] ?? usual;
    if (field.selectedIndex < 0) field.value = usual;
    field.dispatchEvent(new Event("input")); // for its slider
    // Nothing stored may go unseen into the next request.
    if (field[property(field)] !== usual && byId("more").contains(field)) byId("more").open = true;
  }
}
