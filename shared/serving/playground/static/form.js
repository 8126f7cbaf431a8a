// The form that every page has. It keeps the calls in step with it, and marks an old result.
import { addControls, addFreshSeeds } from "./controls.js";
import { byId, config } from "./dom.js";
import { readFields, restoreFields } from "./fields.js";
import { isRunning, start, stop } from "./runs.js";
import { save, saveSoon, setUpWorks } from "./works.js";

// Starts a run whose result is stored as it grows.
export function startSaving(work) {
  start(async (context) => {
    function grew() {
      context.grew();
      saveSoon();
    }
    try {
      return await work({ ...context, grew });
    } finally {
      save();
    }
  });
}

// `request(options)` gives what the form asks for now, which `describe` and `run` then take.
// `snapshot` and `restore` are for the result, as works.js describes them.
export function setUpForm({ controls = config.controls, request, describe, run, snapshot, restore }) {
  const form = byId("form");
  const options = addControls(controls, byId("options"), byId("more-options"));
  const drawSeed = addFreshSeeds(form.elements.seed);
  const initialFields = readFields();
  const now = () => request(options());
  let shown = null; // the request whose result is on the page, as JSON
  let unfinished = false; // whether that result lacks its end

  function refresh() {
    describe(now());
    byId("stale").hidden = shown === null || shown === JSON.stringify(now());
  }

  // Says which request the result now answers. One that answers none cannot be old.
  function setShown(sent) {
    [shown, unfinished] = [sent && JSON.stringify(sent), sent !== null];
    refresh();
  }

  function submit() {
    if (!form.reportValidity()) return stop();
    drawSeed();
    refresh();
    startSaving(async (context) => {
      const remark = await run(now(), context);
      unfinished = false;
      return remark;
    });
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
  setUpWorks({
    snapshot: () => ({ fields: readFields(), shown, unfinished, ...snapshot() }),
    restore(work) {
      ({ shown = null, unfinished = false } = work);
      restoreFields(work.fields ?? {}, initialFields);
      restore(work);
      refresh();
    },
  });
  return { now, refresh, setShown, submit };
}
