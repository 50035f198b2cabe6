// What all widgets share: elements, numbers, axes, and the state of the page (hidden runs and the zoom).
// Names reach the document as text nodes only. Those that Plotly shows were escaped when the page was written.

const SHARED = JSON.parse(document.getElementById("shared").textContent);
const RUNS = SHARED.runs;
const INFINITE = 3.4e38; // tables hold single precision, whose largest number stands for infinity
const AXIS = {
  gridcolor: "#eceff3", zeroline: false, automargin: true, tickformat: ",.6~g", minorloglabels: "complete",
  title: { standoff: 6, font: { size: 12 } },
};
const TEMPLATE = {
  layout: {
    font: { family: getComputedStyle(document.body).fontFamily, size: 12, color: "#1c2430" },
    margin: { l: 70, r: 16, t: 32, b: 40 },
    hovermode: "x unified",
    hoverlabel: { namelength: -1, bgcolor: "white" },
    legend: { orientation: "h", x: 0, y: 1, yanchor: "bottom" },
    xaxis: { ...AXIS, tickformat: ",.12~g", spikethickness: -1, spikecolor: "#888" },
    yaxis: AXIS,
  },
};
const CONFIG = { responsive: true, displaylogo: false, showTips: false, modeBarButtons: [["toImage"]] };
const SYMBOLS = ["circle-open", "cross-thin-open", "square-open", "x-thin-open", "diamond-open", "star-open"];

const view = { hidden: new Set(), pointed: null, zoom: null, listeners: [] };

// Calls `render` now, and whenever a run is hidden or pointed at, or the zoom changes.
function follow(render) {
  view.listeners.push(render);
  return render();
}

function changeView(changes) {
  Object.assign(view, changes);
  return Promise.all(view.listeners.map((render) => render()));
}

const isShown = (item) => !view.hidden.has(item.run);
const isKnown = (value) => value !== null && value !== undefined && Math.abs(value) !== Infinity;
const lowest = (values) => values.reduce((a, b) => Math.min(a, b), Infinity);
const highest = (values) => values.reduce((a, b) => Math.max(a, b), -Infinity);
const withoutInfinity = (values) => values.map((value) => (Math.abs(value) >= INFINITE ? null : value));

function element(tag, properties = {}, ...children) {
  const made = Object.assign(document.createElement(tag), properties);
  made.append(...children);
  return made;
}

function labelled(text, ...controls) {
  return element("label", {}, `${text} `, ...controls);
}

function dropDown(name, options) {
  return element("select", { ariaLabel: name }, ...options.map((option) => element("option", {}, option)));
}

// A chart with a title and a line on how to read it. Returns its elements, so that the texts can change.
function captioned(parent, titleText = "", readingText = "") {
  const [title, reading, target] = [element("h3", {}, titleText), element("p", { className: "note" }, readingText), element("div")];
  parent.append(element("figure", {}, element("figcaption", {}, title, reading), target));
  return { title, reading, target };
}

function position(step, run) {
  const [number, unit] = [step.toLocaleString("en"), RUNS[run].unit];
  return unit === "steps" ? `step ${number}` : `${number} ${unit}`;
}

// The index of the last of the sorted `steps` that is not after `step`, or -1.
function indexUpTo(steps, step) {
  return steps.findLastIndex((each) => each <= step);
}

function formatted(value, isShare = false) {
  if (!isKnown(value)) return "–";
  const size = Math.abs(value);
  if (size >= INFINITE) return value > 0 ? "∞" : "−∞";
  if (isShare) return value > 0 && value < 0.0005 ? "<0.1%" : `${(100 * value).toFixed(1)}%`;
  return size === 0 || (size >= 1e-3 && size < 1e5) ? String(Number(value.toPrecision(3))) : value.toExponential(1);
}

// "log" if no value is negative, and the highest is over `span` times the low ones of some series. Also if a whole series
// is so far below the highest that it would look like zero, unless `span` is infinite.
function scaleFor(series, span) {
  const known = series.map((values) => values.filter(isKnown));
  const positive = known.map((values) => values.filter((value) => value > 0).sort((a, b) => a - b)).filter((values) => values.length);
  const low = lowest(positive.map((values) => values[Math.floor(values.length / 10)]));
  const tops = positive.map((values) => values.at(-1));
  const isWide = highest(tops) > span * low || (span < Infinity && highest(tops) > 10 * lowest(tops));
  return lowest(known.flat()) >= 0 && isWide ? "log" : "linear";
}

// An axis that holds the values with a margin. A constant gets a range in proportion to its size.
// A log axis of under `fineUpTo` decades also has ticks at 2 and 5.
function axisFor(values, type, fineUpTo = 2) {
  const placed = values.filter((value) => isKnown(value) && (type !== "log" || value > 0)).map((value) => (type === "log" ? Math.log10(value) : value));
  if (!placed.length) return { type, range: [0, 1], showticklabels: false, fixedrange: true };
  const [low, high] = [lowest(placed), highest(placed)];
  const margin = 0.07 * (high - low) || (type === "log" ? 0.35 : Math.abs(high) / 2 || 1);
  const decades = high - low + 2 * margin;
  const ticks = type !== "log" || decades < 0.6 ? {} : { dtick: decades < fineUpTo ? "D2" : Math.ceil(decades / 6) };
  return { type, range: [low - margin, high + margin], nticks: 6, fixedrange: true, ...ticks };
}

// Some dashes of a line, to draw over all of its `peers`, so that equal lines show each of their colours in turn.
// The turns go round those that start alike, or else round all.
function stripe(trace, line, peers, [on, off] = [9, 0]) {
  const start = (each) => each.y.slice(0, 3).map((value) => value?.toPrecision(3)).join();
  const alike = peers.filter((peer) => start(peer) === start(line));
  const turns = alike.length > 1 ? alike : peers;
  const [slot, count, period] = [turns.indexOf(line), turns.length, on + off];
  const dash = `0px,${period * slot}px,${on}px,${period * (count - slot) - on}px`;
  return { x: trace.x, y: trace.y, mode: "lines", line: { ...trace.line, dash }, meta: "stripe", hoverinfo: "skip", showlegend: false };
}

function draw(target, data, layout, config = {}) {
  return Plotly.react(target, data, { ...layout, template: TEMPLATE }, { ...CONFIG, ...config });
}
