// Starts Swagger UI, and gives its elements what a screen reader or a keyboard needs and they lack.
const fieldName = (field) => field.closest("tr")?.querySelector(".parameter__name")?.firstChild.textContent ?? "Request body";

const ATTRIBUTES = [
  [".opblock :is(input, select, textarea):not([aria-label])", "aria-label", fieldName],
  [".copy-to-clipboard button", "aria-label", () => "Copy"],
  [".close-modal", "aria-label", () => "Close"],
  [".opblock-tag, .models h4, .modal-ux-header h3", "aria-level", () => 2],
  [".opblock h4, .modal-ux h4", "aria-level", () => 3],
  [".opblock h5", "aria-level", () => 4],
  [".responses-table", "role", () => "table"],
  ["pre.microlight", "tabindex", () => 0],
];

function mend() {
  for (const [selector, name, value] of ATTRIBUTES) {
    for (const found of document.querySelectorAll(selector)) found.setAttribute(name, value(found));
  }
}

new MutationObserver(mend).observe(document.body, { childList: true, subtree: true });
SwaggerUIBundle({ url: "openapi.json", dom_id: "#reference", showCommonExtensions: true });
