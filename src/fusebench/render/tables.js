const PAGE_ROWS = 15;
const FEW_ROWS = 8;
// On a phone, a table with more columns is drawn as cards.
const NARROW_COLUMNS = 2;
const MISSING = "n/a";

function element(tag, properties = {}, ...children) {
  const made = Object.assign(document.createElement(tag), properties);
  made.append(...children);
  return made;
}

// The format specs of Python that a column can have.
function formatter(spec) {
  const [, sign, grouped, places, kind] = spec.match(/^(\+?)(,?)(?:\.(\d+))?([dfeg%]?)$/) ?? [];
  const digits = Number(places ?? (kind === "d" ? 0 : 6));
  if (kind === "e") return (value) => value.toExponential(digits);
  const size = "df%".includes(kind || "g")
    ? { minimumFractionDigits: digits, maximumFractionDigits: digits }
    : { maximumSignificantDigits: digits };
  const style = { style: kind === "%" ? "percent" : "decimal", useGrouping: !!grouped };
  const { format } = new Intl.NumberFormat("en-US", { ...size, ...style, signDisplay: sign ? "exceptZero" : "auto" });
  return (value) => (kind === "g" && value && Math.abs(value) < 1e-4 ? value.toExponential(3) : format(value));
}

// The same spans as `CODE` in document.py.
function withCode(text) {
  return text.split(/`([^`<>&@|\n]+)`/).map((part, at) => (at % 2 ? element("code", {}, part) : part));
}

function fillCell(cell, value, column, table, place) {
  const [address, tail] = [table.links[place], table.marks[place]];
  const text = value === null ? MISSING : typeof value === "number" ? column.shown(value) : value;
  let content = text;
  if (address) content = element("a", { href: address }, text);
  else if (tail) content = element("span", {}, text.slice(0, -tail.length), element("mark", {}, tail));
  else if (column.operator && value) content = element("button", { className: "name", onclick: () => openOperator(value) }, middleCut(text, 90));
  else if (text.length > 160 && !text.includes(". ")) content = element("details", {}, element("summary", {}, middleCut(text, 70)), text);
  else if (text.includes("`")) content = element("span", {}, ...withCode(text));
  cell.replaceChildren(...(content ? [content] : []));
  cell.dataset.label = column.title;
  cell.className = column.format ? "number" : column.toned ? `verdict ${table.tones[value] ?? ""}` : text.length > 40 ? "long" : "short";
  if (column.bar && typeof value === "number") {
    cell.classList.add("bar", column.format[0] !== "+" ? "plain" : value > 0 ? "gain" : "loss");
    cell.style.setProperty("--share", `${(100 * Math.abs(value)) / column.largest}%`);
  }
}

function saveCsv(table, rows) {
  // A spreadsheet would run text that starts like a formula.
  const field = (value) => (typeof value === "string" ? `"${value.replace(/^(?=[=+\-@\t])/, "'").replaceAll('"', '""')}"` : (value ?? ""));
  const lines = [table.columns.map((column) => column.title), ...rows].map((row) => row.map(field).join(","));
  const file = new Blob([`\ufeff${lines.join("\r\n")}\r\n`], { type: "text/csv" });
  element("a", { href: URL.createObjectURL(file), download: `${table.title || "table"}.csv` }).click();
}

function enliven(table) {
  const many = table.rows.length > FEW_ROWS;
  const save = element("button", { onclick: () => saveCsv(table, table.api.rows({ search: "applied" }).data().toArray()) }, "Save as CSV");
  const plain = table.place.querySelector("table");
  plain.tBodies[0].replaceChildren();
  plain.classList.toggle("cards", table.columns.length > NARROW_COLUMNS);
  table.api = new DataTable(plain, {
    data: table.rows,
    columns: table.columns.map((column, at) => ({
      type: column.format ? "num" : "string",
      orderSequence: column.format ? ["desc", "asc", ""] : ["asc", "desc", ""],
      // The library takes a cell for HTML, so it gets none to show. `createdCell` writes the text.
      render: (value, use) => {
        if (use === "display") return "";
        // A number is found as it is shown, with or without its commas, and as it is stored.
        if (use === "filter" && typeof value === "number") {
          const shown = column.shown(value);
          return `${shown} ${shown.replaceAll(",", "")} ${value}`;
        }
        if (use === "filter") return String(value ?? "").replaceAll("&", "&amp;").replaceAll("<", "&lt;");
        return column.format ? (typeof value === "number" ? value : -Infinity) : (value ?? "");
      },
      createdCell: (cell, value, row, line) => fillCell(cell, row[at], column, table, `${line},${at}`),
    })),
    order: [],
    autoWidth: false,
    paging: table.rows.length > PAGE_ROWS,
    pageLength: PAGE_ROWS,
    searchDelay: table.rows.length > 20000 ? 250 : 0,
    language: { search: "Search", entries: { _: "rows", 1: "row" }, zeroRecords: "No row matches." },
    layout: {
      topStart: many ? "search" : null,
      topEnd: null,
      bottomStart: many ? [save, "info"] : save,
      bottomEnd: { paging: { buttons: 5, firstLast: false } },
    },
  });
  // So that the keyboard can scroll a wide table.
  plain.parentElement.tabIndex = 0;
}

const tables = [...document.querySelectorAll(".table")].map((place) => {
  const table = { place, title: place.dataset.title, ...JSON.parse(place.firstElementChild.textContent) };
  table.columns.forEach((column, at) => {
    column.shown = formatter(column.format);
    if (column.bar) column.largest = table.rows.reduce((most, row) => Math.max(most, Math.abs(row[at]) || 0), 0) || 1;
  });
  return table;
});
const { default: DataTable } = await import(`data:text/javascript;base64,${document.getElementById("datatables").textContent}`);
tables.forEach(enliven);
