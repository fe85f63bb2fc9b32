const charts = [...document.querySelectorAll(".chart")];
const figures = new Map(charts.map((chart) => [chart, chart.firstElementChild.textContent]));
const narrow = matchMedia("(max-width: 640px)");

function middleCut(text, most) {
  return text.length <= most ? text : `${text.slice(0, most - 7)}…${text.slice(-6)}`;
}

// A trace without a tooltip of its own gets its values under the titles of their axes.
function addTooltip(trace, layout) {
  if (trace.hovertemplate || ["text", "skip"].includes(trace.hoverinfo)) return;
  const lines = ["x", "y"].map((letter) => {
    const axis = layout[(trace[`${letter}axis`] ?? letter).replace(letter, `${letter}axis`)];
    const title = axis?.title?.text?.split(/;| \((?=[^)]{8})/)[0];
    const numeric = axis?.type !== "category" && !axis?.ticktext && trace[letter]?.some((one) => typeof one === "number");
    return `${title ? `${title}: ` : ""}%{${letter}${numeric ? ":,.5~g" : ""}}`;
  });
  const names = [trace.name && "%{fullData.name}", trace.text && "%{text}"].filter(Boolean);
  trace.hovertemplate = `${[...names, ...lines].join("<br>")}<extra></extra>`;
}

function sharedLength(text, other) {
  let length = 0;
  while (length < text.length && text[length] === other[length]) length++;
  return length;
}

// Long labels lose their middles, unless that is where one differs from the label most like it.
function shortLabels(labels, most) {
  return labels.map((label) => {
    if (label.length <= most) return label;
    const shared = Math.max(0, ...labels.filter((other) => other !== label).map((other) => sharedLength(label, other)));
    if (shared < most - 12) return middleCut(label, most);
    return `${label.slice(0, 6)}…${middleCut(label.slice(Math.min(shared - 8, label.length - most + 7)), most - 7)}`;
  });
}

function fitLabels({ data, layout }, lineLength, lines) {
  const axis = (layout.yaxis ??= {});
  const names = [...new Set(data.flatMap((trace) => trace.y ?? []).filter((one) => typeof one === "string"))];
  if (names.length && !axis.ticktext) Object.assign(axis, { tickvals: names, ticktext: names });
  if (!axis.ticktext) return;
  const texts = axis.ticktext.map((label) => label.replaceAll("&lt;", "<").replaceAll("&amp;", "&"));
  const broken = shortLabels(texts, lineLength * lines).map((label) => {
    if (label.length <= lineLength) return [label];
    // After a separator, if both lines then fit.
    const first = label.slice(0, lineLength).match(/^.*[ _:,.-]/)?.[0].length ?? 0;
    const at = label.length - first <= lineLength ? first : lineLength;
    return [label.slice(0, at), label.slice(at)];
  });
  axis.ticktext = broken.map((parts) => parts.map((part) => part.replaceAll("&", "&amp;").replaceAll("<", "&lt;")).join("<br>"));
  if (layout.height && broken.some((parts) => parts.length > 1)) layout.height = Math.max(layout.height, 130 + 28 * broken.length);
}

// On a phone, labels give way to the drawing. The tooltips keep the whole names.
function fitNarrow({ data, layout }) {
  const axis = layout.yaxis;
  axis.tickfont = { size: 10 };
  for (const trace of data) if (trace.type === "heatmap") Object.assign(trace, { showscale: false, textfont: { size: 8 } });
  if (data[0]?.type === "waterfall") {
    for (const annotation of layout.annotations) annotation.font = { size: 10 };
    layout.margin.r *= 0.85;
  }
  const title = layout.xaxis?.title;
  if (title?.text) Object.assign(title, { text: title.text.replace(/(.{20,32}) (?=.{6})/g, "$1<br>"), font: { size: 11 } });
  layout.margin = { l: 36, r: 10, t: 30, b: 45, ...layout.margin };
}

function draw(chart) {
  const figure = JSON.parse(figures.get(chart));
  for (const trace of figure.data) addTooltip(trace, figure.layout);
  // A waterfall also has a column of figures at its right.
  fitLabels(figure, ...(narrow.matches ? [figure.data[0]?.type === "waterfall" ? 12 : 16, 2] : [45, 1]));
  if (narrow.matches) fitNarrow(figure);
  // A swipe scrolls the page. The chart's own buttons still turn on zooming.
  if (narrow.matches || matchMedia("(pointer: coarse)").matches) figure.layout.dragmode = false;
  const axis = { automargin: true, gridcolor: "#e8edf4", zerolinecolor: "#8793a5" };
  const template = {
    layout: {
      font: { family: getComputedStyle(document.body).fontFamily, size: 13, color: "#1c2430" },
      // Green and red are kept for better and worse.
      colorway: ["#2563eb", "#e8890c", "#9333ea", "#0e9aa7", "#6b7a90", "#b59f00", "#db2777"],
      xaxis: axis,
      yaxis: axis,
      legend: { orientation: "h", y: 1.02, yanchor: "bottom" },
    },
  };
  const layout = { height: 340, template, ...figure.layout, margin: { l: 60, r: 20, t: 30, b: 45, ...figure.layout.margin } };
  // On a resize Plotly takes its size from the element.
  chart.style.height = `${layout.height}px`;
  // Named one by one: the default bar can upload the chart to Plotly's cloud.
  const modeBarButtons = [["toImage", "zoom2d", "pan2d", "resetScale2d"]];
  Plotly.newPlot(chart, figure.data, layout, { responsive: true, displaylogo: false, modeBarButtons });
  chart.on("plotly_click", ({ points: [point] }) => {
    const address = point.data.meta?.links?.[point.pointNumber];
    if (address) location.href = address;
  });
}

// One chart per task, so that a page with many of them shows its text at once.
async function drawAll() {
  delete document.body.dataset.drawn;
  for (const chart of charts) {
    await new Promise((resume) => setTimeout(resume));
    draw(chart);
  }
  document.body.dataset.drawn = narrow.matches ? "narrow" : "wide";
}

const chartsDrawn = drawAll();
narrow.addEventListener("change", drawAll);
