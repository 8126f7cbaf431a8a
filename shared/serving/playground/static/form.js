// The form that every page has. It keeps the calls in step with it, and marks an old result.
import { addControls, addFreshSeeds } from "./controls.js";
import { byId, config } from "./dom.js";
import { isRunning, start, stop } from "./runs.js";

// `request(options)` gives what the form asks for now, which `describe` and `run` then take.
export function setUpForm({ controls = config.controls, request, describe, run }) {
  const form = byId("form");
  const options = addControls(controls, byId("options"), byId("more-options"));
  const drawSeed = addFreshSeeds(form.elements.seed);
  const now = () => request(options());
  let shown = null; // the request whose result is on the page, as JSON

  function refresh() {
    describe(now());
    byId("stale").hidden = shown === null || shown === JSON.stringify(now());
  }

  // For a result that does not answer the form, and so cannot be old.
  function forgetResult() {
    shown = null;
    refresh();
  }

  function submit() {
    if (!form.reportValidity()) return stop();
    drawSeed();
    shown = JSON.stringify(now());
    refresh();
    start((context) => run(now(), context));
  }

  byId("key-field").hidden = !config.needsKey;
  byId("more").hidden = !byId("more-options").childElementCount;
  byId("more").addEventListener("invalid", () => (byId("more").open = true), true);
  form.oninput = form.onchange = refresh;
  form.onsubmit = (event) => {
    event.preventDefault();
    if (!isRunning()) submit();
  };
  addEventListener("pageshow", refresh); // Back restores the fields, with no input event
  refresh();
  return { now, refresh, forgetResult, submit };
}
