// The table of layers at one recorded step, and the chart of its top rows.

const squeezed = (text) => text.toLowerCase().replace(/\s+/g, "");

// The rows whose name holds the text. Failing that, the text may name a parameter, as in "fc.weight": then its layer.
function matching(rows, text) {
  const wanted = squeezed(text);
  const direct = rows.filter((row) => squeezed(row.name).includes(wanted));
  if (direct.length || !wanted.includes(".")) return direct;
  const layer = wanted.slice(0, wanted.lastIndexOf("."));
  const unwrapped = layer.replace(/^((module|_orig_mod)\.)+/, ""); // as DDP and torch.compile name it
  const exact = rows.filter((row) => [layer, unwrapped].includes(squeezed(row.name)));
  return exact.length ? exact : rows.filter((row) => squeezed(row.name).endsWith(`.${layer}`));
}

// The index of the column's last record up to `step`. A record from before a finding cannot stand for a step after it.
function recordOf(column, step, run) {
  const index = indexUpTo(column.steps, step);
  return RUNS[run].marks.some((mark) => column.steps[index] < mark.step && mark.step <= step) ? -1 : index;
}

// The column in which the layer that a finding names is furthest from the median layer, or else the first one.
function openingColumn({ run, rows, columns, opening_step }) {
  const named = rows.findIndex((row) => row.findings.includes(lowest(rows.flatMap((each) => each.findings))));
  const distances = columns.map((column) => {
    const record = recordOf(column, opening_step, run);
    const logs = column.values.map((values) => (isKnown(values[record]) ? Math.log(Math.max(values[record], 1e-30)) : NaN));
    const known = logs.filter(Number.isFinite).sort((a, b) => a - b);
    const excess = logs[named] - known[Math.floor(known.length / 2)];
    return record < 0 ? -1 : Math.max(excess, -excess / 10) || 0; // a low value is more often an effect of a high one
  });
  return distances.indexOf(highest(distances));
}

function layerRow(row, index, columns) {
  const swatch = element("span", { className: "swatch" });
  const badges = row.findings.map((number) => element("span", { className: "number", title: `finding ${number}` }, number));
  const name = element("div", {}, swatch, element("span", { className: "name" }, row.name), ...badges);
  const cells = columns.map(() => element("td"));
  return { ...row, index, swatch, cells, element: element("tr", {}, element("td", { className: "text" }, name), ...cells) };
}

function fillColumn(rows, place, column, record) {
  const largest = highest(rows.map((row) => column.values[row.index][record] ?? 0).filter((value) => value < INFINITE));
  for (const row of rows) {
    const [value, bound] = [column.values[row.index][record], column.bounds?.[row.index][record]];
    const cell = row.cells[place];
    cell.textContent = isKnown(bound) ? `at least ${formatted(bound)}` : formatted(value, column.share);
    cell.title = isKnown(value) || isKnown(bound) ? "" : "NaN, not resolved, or not recorded at this step";
    cell.style.setProperty("--bar", `${Math.min((100 * value) / largest, 100) || 0}%`);
  }
}

function stepText({ run, finding_step, opening_step }, step) {
  if (finding_step === null || step !== opening_step) return position(step, run);
  if (step === finding_step) return `${position(step, run)}, which a finding names`;
  const side = step > finding_step ? "first one recorded after" : "last one recorded before";
  return `${position(step, run)}, the ${side} the finding at ${position(finding_step, run)}`;
}

// Builds one run's table in `parent`, and returns the function that shows it for the present filter and zoom.
function layerTable(parent, table, filter) {
  const { run, steps, columns, charted } = table;
  const rows = table.rows.map((row, index) => layerRow(row, index, columns));
  const slider = element("input", { type: "range", min: 0, max: steps.length - 1, ariaLabel: "Recorded step" });
  slider.value = steps.indexOf(table.opening_step);
  const readout = element("output");
  const ages = columns.map(() => element("small"));
  const headers = columns.map((column, place) => element("th", { title: column.meaning }, element("button", {}, column.title), ages[place]));
  const head = element("thead", {}, element("tr", {}, element("th", { className: "text" }, "name"), ...headers));
  const body = element("tbody");
  const nothing = element("p", { className: "note", role: "status" });
  const beside = element("div", { className: "layers" }, element("div", { className: "wide" }, element("table", {}, head, body), nothing));
  parent.append(element("div", { className: "controls", hidden: !charted }, labelled("Table at", slider, readout)), beside);
  const figure = charted && captioned(beside);
  let [ranking, direction, namedFirst] = [openingColumn(table), -1, true];
  let shown = [];

  function fill() {
    const step = steps[slider.value];
    const records = columns.map((column) => recordOf(column, step, run));
    readout.textContent = stepText(table, step);
    columns.forEach((column, place) => {
      const own = column.steps[records[place]];
      ages[place].textContent = own === step ? "" : own === undefined ? "not recorded" : `at ${position(own, run)}`;
      headers[place].ariaSort = place !== ranking ? null : direction < 0 ? "descending" : "ascending";
      fillColumn(rows, place, column, records[place]);
    });
    const value = (row) => columns[ranking].values[row.index][records[ranking]];
    const key = (row) => (isKnown(value(row)) ? direction * value(row) : Number.MAX_VALUE);
    const named = (row) => (namedFirst ? Math.min(...row.findings, 1e9) : 0);
    rows.sort((a, b) => named(a) - named(b) || key(a) - key(b) || a.index - b.index);
  }

  function list() {
    shown = matching(rows, filter.value);
    body.replaceChildren(...shown.map((row) => row.element));
    nothing.textContent = shown.length ? "" : `No layer matches “${filter.value.trim()}”.`;
    if (charted) shown.forEach((row, rank) => (row.swatch.style.background = SHARED.partColours[rank] ?? ""));
  }

  function chart() {
    if (!charted) return;
    const { title, meaning, share, steps: x, breaks, values } = columns[ranking];
    figure.title.textContent = `The top rows' ${title}`;
    figure.reading.textContent = `${meaning[0].toUpperCase()}${meaning.slice(1)}. If one layer leaves the others, check its rate and its initial weights.`;
    const lines = shown.slice(0, SHARED.partColours.length).map((row, rank) => {
      return { run, x, breaks, y: withoutInfinity(values[row.index]), sparse: true, style: "solid", label: row.label, colour: SHARED.partColours[rank] };
    });
    return drawSteps(figure.target, { lines, share, height: 290, log_from: share ? Infinity : 10, cut_from: 1e10, cursor: steps[slider.value] });
  }

  slider.oninput = () => (fill(), list(), chart());
  headers.forEach((header, place) => {
    header.onclick = () => {
      [ranking, direction, namedFirst] = [place, place === ranking && !namedFirst ? -direction : -1, false];
      slider.oninput();
    };
  });
  fill();
  return () => (list(), chart());
}

function layers(parent, tables) {
  const select = dropDown("Run", tables.map((table) => RUNS[table.run].name));
  select.selectedIndex = Math.max(tables.findIndex((table) => table.finding_step !== null), 0);
  const swatch = element("span", { className: "swatch" });
  const filter = element("input", { type: "search", placeholder: "A layer's or a parameter's name", ariaLabel: "Filter by name", size: 32 });
  const choice = RUNS.length > 1 ? [labelled("Run", swatch, select)] : [];
  const areas = tables.map(() => element("div"));
  parent.append(element("div", { className: "controls" }, ...choice, labelled("Filter", filter)), ...areas);
  const built = [];

  function show() {
    tables.forEach((table, index) => (select.options[index].disabled = !isShown(table)));
    if (!isShown(tables[select.selectedIndex]) && tables.some(isShown)) select.selectedIndex = tables.findIndex(isShown);
    const chosen = select.selectedIndex;
    areas.forEach((area, index) => (area.hidden = index !== chosen || !isShown(tables[index])));
    swatch.style.background = RUNS[tables[chosen].run].colour;
    return (built[chosen] ??= layerTable(areas[chosen], tables[chosen], filter))();
  }

  select.onchange = filter.oninput = show;
  return follow(show);
}
