// Charts against the step. They share one zoom, follow the hidden runs, and mark the findings.
// A line has `x`, `y`, `breaks` (the indices after which it stops), a `style`, a `label`, and a `run` or a `colour`.

const STYLES = {
  solid: { width: 1.8, dashes: [9, 0] },
  dash: { width: 1.8, dashes: [7, 4], dot: { symbol: "line-ew-open", size: 8, line: { width: 2 } } },
  dot: { width: 1.8, dashes: [2, 3], dot: { symbol: "diamond", size: 6 } },
  median: { width: 2, dashes: [9, 0], isDerived: true },
  faint: { width: 1, dashes: [9, 0], isFaint: true },
  bound: { symbol: "triangle-up-open" },
  rough: { symbol: "hexagon-open" },
};
const MOST_DOTS = { sparse: 150, dense: 60 };
const LEGEND_INK = "#5b6675";

const colourOf = (line) => line.colour ?? RUNS[line.run].colour;
const isMostlyJoined = (line) => stretches(line).length <= line.y.filter(isKnown).length / 2;

// The index ranges of a line's unbroken stretches.
function stretches(line) {
  const stops = new Set(line.breaks);
  const found = [];
  line.y.forEach((value, index) => {
    if (!isKnown(value)) return;
    if (found.at(-1)?.at(-1) === index - 1 && !stops.has(index - 1)) found.at(-1).push(index);
    else found.push([index]);
  });
  return found;
}

function bandTrace(line, parts, colour) {
  const x = parts.flatMap((part) => [...part, ...part.toReversed()].map((index) => line.x[index]).concat(null));
  const low = (index) => Math.max(line.low[index], line.high[index] * 1e-9); // zero has no place on a log axis
  const y = parts.flatMap((part) => [...part.map(low), ...part.toReversed().map((index) => line.high[index]), null]);
  const shade = { fill: "toself", fillcolor: colour, opacity: 0.2, line: { color: colour, width: 2 } };
  return { x, y, mode: "lines", meta: "interval", hoverinfo: "skip", showlegend: false, ...shade };
}

// The traces of one line. `peers` are the chart's lines in its style, one of each colour.
function lineTraces(line, peers, inView, hover) {
  const style = STYLES[line.style];
  const colour = colourOf(line);
  const [slot, count] = [peers.findIndex((peer) => colourOf(peer) === colour), peers.length];
  const parts = stretches(line);
  const pick = (values, chosen) => chosen.flatMap((part) => [...part.map((index) => values[index]), null]);
  const name = line.colour || RUNS.length === 1 ? line.label : `${RUNS[line.run].label}: ${line.label}`;
  const trace = { x: pick(line.x, parts), y: pick(line.y, parts), name, meta: line.style, showlegend: false };
  trace.hovertemplate = `${hover}%{_xother}`; // also shows the step if it differs from the cursor's
  if (style.symbol) return { own: [{ ...trace, mode: "markers", marker: { color: colour, symbol: style.symbol, size: 8 } }] };
  if (line.low) {
    trace.text = pick(line.low.map((low, index) => `(95%: ${formatted(low)} to ${formatted(line.high[index])})`), parts);
    trace.hovertemplate = `${hover} %{text}%{_xother}`;
  }
  const [on, off] = style.dashes;
  Object.assign(trace, { mode: "lines", line: { color: colour, width: style.width, dash: off ? `${on}px,${off}px` : "solid", simplify: false } });
  if (style.isFaint) trace.opacity = Math.max(0.45 / Math.sqrt(count), 0.18);
  if (style.isDerived) Object.assign(trace, { hovertemplate: undefined, hoverinfo: "skip" });

  const areFew = line.x.filter(inView).length <= MOST_DOTS[line.sparse ? "sparse" : "dense"];
  const dotted = style.isDerived ? [] : parts.filter((part) => areFew || part.length === 1);
  const plain = count > 1 ? { symbol: SYMBOLS[slot % SYMBOLS.length], size: 5.5, line: { width: 1.2 } } : { size: 5 };
  const marker = isMostlyJoined(line) ? plain : (style.dot ?? plain); // without a line, the dots must show the style
  const dots = { x: pick(line.x, dotted), y: pick(line.y, dotted), mode: "markers", marker: { color: colour, ...marker } };
  return {
    own: [...(line.low ? [bandTrace(line, parts, colour)] : []), trace],
    over: [
      ...(count > 1 && !style.isFaint ? [stripe(trace, peers[slot], peers, style.dashes)] : []),
      ...(dotted.length ? [{ ...dots, name, meta: "dots", hoverinfo: "skip", showlegend: false }] : []),
    ],
  };
}

// An entry for each style, where the title alone does not explain it. The bar of runs explains the colours.
function legendTraces(lines) {
  const ink = RUNS.length === 1 ? RUNS[0].colour : LEGEND_INK;
  const byStyle = Map.groupBy(lines.filter((line) => !line.colour), (line) => line.style);
  const entries = [...byStyle].map(([name, same]) => {
    const { symbol, dot, width, dashes, isFaint } = STYLES[name];
    const look = symbol || !same.some(isMostlyJoined)
      ? { mode: "markers", marker: { color: ink, ...(symbol ? { symbol, size: 8 } : dot) } }
      : { mode: "lines", opacity: isFaint ? 0.45 : 1, line: { color: ink, width, dash: dashes[1] ? `${dashes[0]}px,${dashes[1]}px` : "solid" } };
    return { name: [...new Set(same.map((line) => line.label))].join(", "), ...look };
  });
  if (lines.some((line) => line.low)) entries.push({ name: "95% interval", mode: "lines", opacity: 0.2, line: { color: ink, width: 9 } });
  const isPlain = entries.length === 1 && byStyle.has("solid");
  return isPlain ? [] : entries.map((entry) => ({ ...entry, x: [null], y: [null], meta: "legend", hoverinfo: "skip" }));
}

// A line at each finding's step. Findings that are close together share a label.
function findingMarks(runs, [first, last], unlabelled) {
  const shapes = [];
  for (const [row, run] of runs.filter((each) => RUNS[each].marks.length).entries()) {
    const color = RUNS.length === 1 ? SHARED.alarm : RUNS[run].colour;
    const marks = RUNS[run].marks.filter(({ step }) => first <= step && step <= last).sort((a, b) => a.step - b.step);
    let open = null;
    for (const { step, number } of marks) {
      const shape = { type: "line", x0: step, x1: step, y0: 0, y1: 1 - 0.1 * (row % 6), yref: "paper", line: { color, width: 1, dash: "dash" } };
      shapes.push(shape);
      if (unlabelled) continue;
      if (open && step - open.x0 < (last - first) / 8) {
        open.label.text += `and ${number} `;
        continue;
      }
      const xanchor = step > (first + last) / 2 ? "right" : "left";
      shape.label = { text: ` finding ${number} `, font: { color, size: 12 }, textposition: "end", textangle: 0, xanchor, yanchor: "top" };
      open = shape;
    }
  }
  return shapes;
}

// The y axis for the values in view. In the whole run's view, diverged values are cut off to keep the rest readable.
function valueAxis(lines, { log_from, cut_from, from_zero }, inView) {
  const type = scaleFor(lines.map((line) => line.y), log_from);
  const visible = (line, values) => values.filter((value, index) => isKnown(value) && isKnown(line.y[index]) && inView(line.x[index]));
  let values = lines.flatMap((line) => visible(line, line.y));
  const [least, most] = [lowest(values), highest(values)];
  const ends = lines.filter((line) => line.low).flatMap((line) => [...visible(line, line.low), ...visible(line, line.high)]);
  values = values.concat(ends.map((end) => Math.min(Math.max(end, least / 3), most * 3)));
  const early = highest(lines.flatMap((line) => line.y.filter(isKnown).slice(0, 5)));
  const isCut = type === "log" && !view.zoom && early > 0 && most > early * cut_from;
  const cut = isCut ? early * Math.sqrt(cut_from) : Infinity;
  values = values.map((value) => Math.min(value, cut));
  if (from_zero && type === "linear") values.push(0);
  const note = { text: `▲ cut off: reaches ${formatted(most)}`, x: 1, y: 1, xref: "paper", yref: "paper", xanchor: "right", yanchor: "bottom", showarrow: false };
  return { yaxis: axisFor(values, type), cut, annotations: isCut ? [{ ...note, font: { color: LEGEND_INK } }] : [] };
}

// A marker at the top of the chart wherever a line goes above the cut.
function cutTrace(line, cut) {
  const x = line.x.filter((_, index) => line.y[index] > cut && !(line.y[index - 1] > cut));
  const marker = { color: colourOf(line), symbol: "triangle-up", size: 10 };
  return { x, y: x.map(() => cut), mode: "markers", marker, meta: "cut", hoverinfo: "skip", showlegend: false };
}

function stepRange() {
  const margin = (SHARED.last - SHARED.first) / 100 || 1;
  return view.zoom ? [...view.zoom] : [SHARED.first - margin, SHARED.last + margin];
}

// `chart` has `lines`, `height` and `log_from`, and may have `cut_from`, `from_zero`, `share`, `unlabelled` and a `cursor`.
async function drawSteps(target, chart) {
  const lines = chart.lines.filter(isShown);
  const range = stepRange();
  const inView = (step) => range[0] <= step && step <= range[1];
  const traces = lines.map((line) => {
    const peers = new Map(lines.filter((other) => other.style === line.style).map((other) => [colourOf(other), other]));
    const { own, over = [] } = lineTraces(line, [...peers.values()], inView, chart.share ? "%{y:.1%}" : "%{y:.4~g}");
    const isFaded = line.run !== view.pointed && lines.some((other) => other.run === view.pointed);
    if (isFaded) for (const trace of [...own, ...over]) trace.opacity = 0.1 * (trace.opacity ?? 1);
    return { own, over };
  });
  const data = [...traces.flatMap(({ own }) => own), ...traces.flatMap(({ over }) => over), ...legendTraces(lines)];
  const { yaxis, cut, annotations } = valueAxis(lines, chart, inView);
  if (cut < Infinity) data.push(...lines.filter((line) => !STYLES[line.style].isDerived).map((line) => cutTrace(line, cut)));
  const shapes = findingMarks([...new Set(lines.map((line) => line.run))], range, chart.unlabelled);
  if (isKnown(chart.cursor)) {
    shapes.push({ type: "line", x0: chart.cursor, x1: chart.cursor, y0: 0, y1: 1, yref: "paper", layer: "below", line: { color: "#d5dae1", width: 4 } });
  }
  const layout = {
    height: chart.height, shapes, annotations, showlegend: true,
    legend: { itemclick: false, itemdoubleclick: false },
    xaxis: { range, automargin: false, title: { text: SHARED.unit }, ...(range[1] - range[0] < 10 ? { dtick: 1 } : {}) },
    yaxis: { ...yaxis, automargin: false, ...(chart.share ? { tickformat: ".2~%" } : {}) },
  };
  const isNew = !target.data;
  await draw(target, data, layout, { doubleClick: false });
  if (!isNew) return;
  target.on("plotly_doubleclick", () => changeView({ zoom: null }));
  target.on("plotly_relayout", (change) => {
    if ("xaxis.range[0]" in change || "xaxis.range[1]" in change) changeView({ zoom: [...target.layout.xaxis.range] });
  });
}

function steps(parent, chart) {
  const target = parent.appendChild(element("div"));
  return follow(() => drawSteps(target, { ...chart, cut_from: chart.diverges ? 1000 : Infinity }));
}

function menu(parent, charts) {
  const select = dropDown("Tag", charts.map((chart) => chart.name));
  parent.append(element("div", { className: "controls" }, labelled("Tag", select)));
  const { title, reading, target } = captioned(parent);
  select.onchange = () => {
    const chart = charts[select.selectedIndex];
    title.textContent = chart.name;
    reading.textContent = chart.meaning || "The glossary has no entry for this tag.";
    return drawSteps(target, chart);
  };
  return follow(select.onchange);
}
