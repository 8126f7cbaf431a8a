// Keeps the end of a growing result in view, unless the user has scrolled away from it.
import { byId } from "./dom.js";

const SLACK = 8; // pixels

// Gives a function to call when the result has grown. Make a new one for each run.
export function follower() {
  const heights = new Map(); // of each scrolling box, when it was last looked at
  let pageTop = null; // where this left the page
  let scheduled = false;

  function follow() {
    scheduled = false;
    const boxes = [...byId("output").querySelectorAll(".scrolls")];
    if (document.activeElement.isContentEditable) return; // the user is correcting a line
    for (const box of boxes.filter((box) => box.matches(".grows"))) {
      const wasAtEnd = box.scrollTop + box.clientHeight >= Math.min(heights.get(box) ?? 0, box.scrollHeight) - SLACK;
      if (wasAtEnd) box.scrollTop = box.scrollHeight;
      heights.set(box, box.scrollHeight);
    }
    if (pageTop === null || Math.abs(scrollY - pageTop) < SLACK) {
      const inView = boxes.findLast((box) => box.offsetHeight) ?? byId("output");
      inView.scrollIntoView({ block: "nearest" });
      pageTop = scrollY;
    }
  }

  return () => {
    if (!scheduled) requestAnimationFrame(follow);
    scheduled = true;
  };
}
