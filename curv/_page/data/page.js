// Turns each element with `data-widget` and JSON inside into a chart, a menu of charts or a table of layers.
// Names reach the document as text nodes only. Those that Plotly shows were escaped when the page was written.

const AXIS = { gridcolor: "#eceff3", zeroline: false, automargin: true, title: { standoff: 8, font: { size: 13 } } };
const TEMPLATE = {
  layout: {
    font: { family: getComputedStyle(document.body).fontFamily, size: 12, color: "#1c2430" },
    margin: { l: 70, r: 16, t: 30, b: 44 },
    hovermode: "x unified",
    hoverlabel: { namelength: -1, bgcolor: "white" },
    legend: { orientation: "h", x: 0, y: 1, yanchor: "bottom" },
    xaxis: { ...AXIS, exponentformat: "none", separatethousands: true, spikethickness: -1, spikecolor: "#888" },
    yaxis: { ...AXIS, exponentformat: "e", minexponent: 4 },
  },
};
const CONFIG = { responsive: true, displaylogo: false, modeBarButtons: [["toImage", "pan2d", "zoom2d", "resetScale2d"]] };
const CHARTED_ROWS = 6;

function element(tag, properties = {}, ...children) {
  const made = Object.assign(document.createElement(tag), properties);
  made.append(...children);
  return made;
}

function draw(target, { data, layout }) {
  // Plotly writes into a layout, and the choices of a menu must not inherit each other's zoom.
  return Plotly.react(target, data, { ...structuredClone(layout), template: TEMPLATE }, CONFIG);
}

function chart(parent, figure) {
  return draw(parent.appendChild(element("div")), figure);
}

function menu(parent, { label, choices }) {
  const select = element("select", {}, ...choices.map((choice) => element("option", {}, choice.name)));
  const target = element("div");
  parent.append(element("label", { className: "note" }, `${label} `, select), target);
  select.onchange = () => draw(target, choices[select.selectedIndex]);
  return select.onchange();
}

function formatted(value, isShare) {
  if (value === null) return "–";
  if (isShare) return value > 0 && value < 0.0005 ? "<0.1%" : `${(100 * value).toFixed(1)}%`;
  const size = Math.abs(value);
  return size === 0 || (size >= 1e-3 && size < 1e5) ? String(Number(value.toPrecision(3))) : value.toExponential(1);
}

function layerRow(row, columns, largest) {
  const swatch = element("span", { className: "swatch" });
  const badges = row.findings.map((number) => element("span", { className: "number", title: `finding ${number}` }, number));
  const name = element("div", {}, swatch, element("span", { className: "name" }, row.name), ...badges);
  const cells = row.values.map((value, index) => {
    const cell = element("td", { title: value ?? "not measured" }, formatted(value, columns[index].share));
    cell.style.setProperty("--bar", `${(100 * value) / largest[index] || 0}%`);
    return cell;
  });
  return { ...row, swatch, element: element("tr", {}, element("td", { className: "text" }, name), ...cells) };
}

function layerFigure(rows, column, index, step) {
  const data = rows.map((row, rank) => ({
    ...row.courses[index],
    name: row.label,
    mode: row.courses[index].x.length <= 40 ? "lines+markers" : "lines",
    line: { color: COLOURS[rank], width: 1.5 },
    marker: { size: 4 },
    hovertemplate: column.share ? "%{y:.1%}%{_xother}" : "%{y:.4~g}%{_xother}",
  }));
  const positive = data.some((trace) => trace.y.some((value) => value > 0));
  const scale = column.share ? { tickformat: ".2~%" } : { type: positive ? "log" : "linear", minorloglabels: "complete" };
  const mark = { type: "line", x0: step, x1: step, y0: 0, y1: 1, yref: "paper", line: { color: "#c1121f", width: 1, dash: "dash" } };
  const axes = { xaxis: { title: { text: "step" } }, yaxis: { title: { text: column.title }, ...scale } };
  return { data, layout: { ...axes, height: 350, showlegend: false, shapes: step === null ? [] : [mark] } };
}

function layers(parent, { step, charted, opening, columns, rows: given }) {
  const largest = columns.map((_, index) => given.reduce((top, row) => Math.max(top, row.values[index] ?? 0), 0));
  const rows = given.map((row) => layerRow(row, columns, largest));
  const filter = element("input", { type: "search", placeholder: `Filter ${rows.length.toLocaleString("en")} names`, ariaLabel: "Filter by name" });
  const headers = columns.map((column) => element("th", { title: column.meaning }, element("button", {}, column.title)));
  const head = element("thead", {}, element("tr", {}, element("th", { className: "text" }, "name"), ...headers));
  const body = element("tbody");
  const table = element("div", { className: "wide" }, element("table", {}, head, body));
  const target = element("div");
  parent.append(filter, element("div", { className: "layers" }, table, ...(charted ? [target] : [])));
  let ranking = opening;

  function show() {
    const shown = rows.filter((row) => row.name.toLowerCase().includes(filter.value.toLowerCase()));
    body.replaceChildren(...shown.map((row) => row.element));
    table.scrollTop = 0;
    if (!charted) return;
    shown.forEach((row, rank) => (row.swatch.style.background = rank < CHARTED_ROWS ? COLOURS[rank] : ""));
    return draw(target, layerFigure(shown.slice(0, CHARTED_ROWS), columns[ranking], ranking, step));
  }

  headers.forEach((header, index) => {
    header.onclick = () => {
      const ascending = header.ariaSort === "descending";
      headers.forEach((other) => (other.ariaSort = null));
      header.ariaSort = ascending ? "ascending" : "descending";
      const key = (row) => (row.values[index] === null ? Number.MAX_VALUE : ascending ? row.values[index] : -row.values[index]);
      rows.sort((a, b) => key(a) - key(b));
      ranking = index;
      show();
    };
  });
  filter.oninput = show;
  return show();
}

(async () => {
  for (const parent of document.querySelectorAll("[data-widget]")) {
    await { chart, menu, layers }[parent.dataset.widget](parent, JSON.parse(parent.firstElementChild.textContent));
    await new Promise((resume) => setTimeout(resume)); // lets the browser paint what is ready
  }
  document.body.dataset.drawn = "all";
})();
