// CSV that a spreadsheet opens by a double click, as `endpoint-handlers run --excel` writes it.
const BYTE_ORDER_MARK = "\ufeff"; // or Excel reads the system's own encoding

// Where numbers have a decimal comma, Excel expects semicolons between the cells.
const decimalComma = (0.5).toLocaleString(navigator.language).includes(",");

function cell(value) {
  if (typeof value === "number") return decimalComma ? String(value).replace(".", ",") : String(value);
  const text = /^\s*[=+@-]/.test(value) ? `'${value}` : value; // a spreadsheet would run it, quoted or not
  return `"${text.replaceAll('"', '""')}"`;
}

export const toCsv = (rows) =>
  BYTE_ORDER_MARK + rows.map((row) => `${row.map(cell).join(decimalComma ? ";" : ",")}\r\n`).join("");
