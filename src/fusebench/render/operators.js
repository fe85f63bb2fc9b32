// One operator across the whole page: its rows in every table, its advice, and its calls on the timeline.
const SHOWN_ROWS = 6;
const panel = document.getElementById("operator");

function mentions(text, name) {
  const quoted = name.replace(/[.*+?^${}()|[\]\\]/g, "\\$&");
  return new RegExp(`(?<![\\w:])${quoted}(?!\\w)`).test(text);
}

// A button above a table or a chart, which undoes what the panel did to it.
function offerUndo(place, label, undo) {
  const button = element("button", { className: "undo", onclick: () => { button.remove(); undo(); } }, label);
  place.before(button);
  panel.close();
  button.scrollIntoView();
  button.focus({ preventScroll: true });
}

function undoEarlier(place) {
  if (place.previousElementSibling?.matches(".undo")) place.previousElementSibling.click();
}

function rowsOf(table, name) {
  const places = table.columns.flatMap((column, at) => (column.operator ? [at] : []));
  const isOwn = (row) => places.some((at) => row[at] === name);
  const rows = table.rows.filter(isOwn);
  if (!rows.length) return [];
  const shown = table.columns.flatMap((column, at) => (rows.every((row) => [name, "", null].includes(row[at])) ? [] : [at]));
  const head = shown.map((at) => element("th", { className: table.columns[at].format ? "number" : "" }, table.columns[at].title));
  const body = rows.slice(0, SHOWN_ROWS).map((row) => {
    const cells = shown.map(() => element("td"));
    shown.forEach((at, place) => fillCell(cells[place], row[at], { ...table.columns[at], operator: false }, table));
    return element("tr", {}, ...cells);
  });
  const showAll = () => {
    undoEarlier(table.place);
    table.api.search("");
    table.api.search.fixed("operator", (_, row) => isOwn(row)).draw();
    offerUndo(table.place, `Only ${middleCut(name, 40)}. Show every row`, () => table.api.search.fixed("operator", null).draw());
  };
  const section = table.place.closest("section").querySelector("h2")?.textContent;
  return [
    element("h3", {}, [...new Set([section, table.title])].filter(Boolean).join(" · ")),
    element("div", { className: "sideways" }, element("table", { className: shown.length > NARROW_COLUMNS ? "cards" : "" }, element("thead", {}, element("tr", {}, ...head)), element("tbody", {}, ...body))),
    ...(rows.length > SHOWN_ROWS ? [element("button", { onclick: showAll }, `Show all ${rows.length.toLocaleString("en-US")} rows`)] : []),
  ];
}

// A timeline shortens a long name in its middle.
function isCallOf(label, name) {
  const [start, end] = label.replaceAll("&lt;", "<").replaceAll("&amp;", "&").split("…");
  const whole = name.replace(/^void /, "");
  return end === undefined ? start === whole : whole.startsWith(start) && whole.endsWith(end);
}

// A call may be far thinner than a pixel, so each gets a pointer too.
function markCalls(chart, calls) {
  const places = calls.flatMap((own, lane) => own.map((at) => [chart.data[lane], at]));
  Plotly.restyle(chart, { selectedpoints: calls.slice(0, chart.data.length) });
  Plotly.addTraces(chart, {
    mode: "markers",
    x: places.map(([lane, at]) => lane.base[at] + lane.x[at] / 2),
    y: places.map(([lane, at]) => lane.y[at] - 0.42),
    marker: { symbol: "triangle-down", size: 9, color: "#db2777" },
    hoverinfo: "skip",
    cliponaxis: true,
  });
}

function timelinesOf(name) {
  return charts.flatMap((chart) => {
    const calls = (chart.data ?? []).map((trace) =>
      (trace.meta?.calls ? trace.hovertext : []).flatMap((label, at) => (isCallOf(label, name) ? [at] : [])),
    );
    const count = calls.flat().length;
    const show = () => {
      undoEarlier(chart.parentElement);
      markCalls(chart, calls);
      offerUndo(chart.parentElement, `${middleCut(name, 40)} is marked. Clear the marks`, () => draw(chart));
    };
    const section = chart.closest("section").querySelector("h2").textContent;
    return count ? [element("button", { onclick: show }, `Mark ${count.toLocaleString("en-US")} of its calls on the ${section.replace("Timeline", "timeline")}`)] : [];
  });
}

async function openOperator(name) {
  await chartsDrawn;
  const advice = [...document.querySelectorAll("main .advice")].filter((one) => mentions(one.textContent, name));
  const fuller = [...document.querySelectorAll("main a.operators")].map((link) =>
    element("p", {}, element("a", { href: `${link.getAttribute("href")}#operator=${encodeURIComponent(name)}` },
      `Its input shapes: ${link.closest("section").querySelector("h2").textContent}`)),
  );
  panel.replaceChildren(
    element("button", { className: "close", onclick: () => panel.close() }, "Close"),
    element("h2", { id: "operator-name" }, name),
    ...timelinesOf(name),
    ...fuller,
    ...tables.flatMap((table) => rowsOf(table, name)),
    element("h3", {}, "Advice"),
    ...(advice.length ? advice.map((one) => one.cloneNode(true)) : [element("p", { className: "note" }, "No advice names this operator.")]),
  );
  panel.showModal();
}

if (location.hash.startsWith("#operator=")) await openOperator(decodeURIComponent(location.hash.slice("#operator=".length)));
await chartsDrawn;
document.body.dataset.ready = "yes";
