// The spectrum browser: one block's spectra at one round, and one statistic over time and across the blocks.
// Each axis holds the values of all rounds, so it stays fixed while the slider moves.

const MOST_TICKS = 30;

// The index of the run's last round up to `step`. A saved report has one round, which goes with every step.
const roundOf = (run, step) => (run.is_saved ? 0 : indexUpTo(run.steps, step));
const runName = (run, text) => (RUNS.length === 1 ? text : `${RUNS[run.run].label}: ${text}`);

function drawSpectrum(target, runs, prefix, kind, step) {
  const having = runs.filter((run) => run.blocks[prefix]);
  const all = having.flatMap((run) => run.blocks[prefix].spectra[kind]).filter(Boolean);
  const traces = (index, look) =>
    having.map((run) => ({
      ...{ x: [], y: [], ...run.blocks[prefix].spectra[kind][index(run)] },
      line: { color: RUNS[run.run].colour, width: 1.8 },
      marker: { size: 4 },
      showlegend: false,
      ...look(run),
    }));
  const first = traces((run) => (run.steps.length > 1 ? 0 : -1), () => ({ mode: "lines", opacity: 0.22, meta: "first", hoverinfo: "skip" }));
  const now = traces((run) => roundOf(run, step), (run) => ({ mode: "lines+markers", meta: "now", name: runName(run, "eigenvalue"), hovertemplate: "%{y:.4~g}%{_xother}" }));
  const stripes = now.length > 1 ? now.map((trace) => stripe(trace, trace, now)) : [];
  const xaxis = { ...axisFor([1, ...all.map((each) => each.x.at(-1))], "log"), title: { text: "rank" } };
  const yaxis = { ...axisFor(all.flatMap((each) => [each.y[0], each.y.at(-1)]), "log"), title: { text: "eigenvalue" }, tickformat: ".0e" };
  const empty = { text: "no nonzero eigenvalue", x: 0.5, y: 0.5, xref: "paper", yref: "paper", showarrow: false };
  const annotations = now.some((trace) => trace.x.length) ? [] : [empty];
  return draw(target, [...first, ...now, ...stripes], { height: 270, margin: { l: 56, t: 8 }, xaxis, yaxis, annotations });
}

function drawAcross(target, runs, blocks, name, step) {
  const series = (run, block) => withoutInfinity(run.blocks[block.prefix]?.statistics[name] ?? []);
  const all = runs.flatMap((run) => blocks.map((block) => series(run, block)));
  const data = runs.map((run, slot) => ({
    x: blocks.map((_, place) => place),
    y: blocks.map((block) => series(run, block)[roundOf(run, step)] ?? null),
    text: blocks.map((block) => runName(run, block.label)),
    mode: "markers",
    marker: { color: RUNS[run.run].colour, size: blocks.length > MOST_TICKS ? 5 : 9, symbol: runs.length > 1 ? SYMBOLS[slot % SYMBOLS.length] : "circle", line: { width: runs.length > 1 ? 1.5 : 0 } },
    hovertemplate: "%{text} : %{y:.4~g}<extra></extra>",
    showlegend: false,
  }));
  const places = [...blocks.keys()].filter((place) => place % Math.ceil(blocks.length / MOST_TICKS) === 0);
  const xaxis = { tickvals: places, ticktext: places.map((place) => blocks[place].label), range: [-0.5, blocks.length - 0.5], fixedrange: true };
  return draw(target, data, { height: 260, hovermode: "closest", xaxis, yaxis: axisFor(all.flat(), scaleFor(all, 10)) });
}

// For each run: the statistic's value or why it has none, and how H was obtained.
function readouts(runs, prefix, name, step, methods) {
  return runs.filter((run) => run.blocks[prefix]).map((run) => {
    const [block, round] = [run.blocks[prefix], roundOf(run, step)];
    const label = RUNS.length > 1 ? `${RUNS[run.run].name}: ` : "";
    if (!block.methods[round]) return element("p", {}, `${label}not measured at this round.`);
    const [value, reason, method] = [block.statistics[name]?.[round], block.reasons[round]?.[name], block.methods[round]];
    const text = isKnown(value) ? formatted(value) : reason ? `NaN (${reason})` : "not defined for this block";
    const when = run.is_saved ? "" : ` at ${position(run.steps[round], run.run)}`;
    const caveats = Object.keys(methods).filter((key) => method.includes(key)).map((key) => ` ${methods[key]}`);
    const thinned = run.steps.length < run.rounds ? ` The page holds ${run.steps.length} of the ${run.rounds} rounds.` : "";
    return element("p", {}, `${label}${name} = ${text}${when}. Method: ${method}.${caveats.join("")}${thinned}`);
  });
}

function browser(parent, { blocks, matrices, statistics, methods, runs: allRuns }) {
  const logs = allRuns.filter((run) => !run.is_saved);
  const rounds = [...new Set(logs.flatMap((run) => run.steps))].sort((a, b) => a - b);
  const blockMenu = dropDown("Block", blocks.map((block) => block.name));
  const groups = [...Map.groupBy(statistics, (each) => each.group)];
  const options = (members) => members.map((each) => element("option", { title: each.meaning }, each.name));
  const statisticMenu = element("select", { ariaLabel: "Statistic" }, ...groups.map(([label, members]) => element("optgroup", { label }, ...options(members))));
  const slider = element("input", { type: "range", min: 0, max: rounds.length - 1, ariaLabel: "Round" });
  slider.value = rounds.length - 1;
  const when = element("output");
  const sliding = rounds.length > 1 ? [labelled("Round", slider, when)] : [];
  const [upper, lower] = [element("div", { className: "side-by-side spectra" }), element("div", { className: "side-by-side statistic" })];
  const [meaning, values] = [element("span", { className: "meaning" }), element("div", { className: "note readouts" })];
  parent.append(element("div", { className: "controls" }, labelled("Block", blockMenu), ...sliding), upper);
  parent.append(element("div", { className: "controls" }, labelled("Statistic", statisticMenu), meaning), values, lower);
  const spectra = matrices.map(({ title, reading }) => captioned(upper, title, reading));
  const course = logs.length ? captioned(lower, "", "The grey bar is the slider's round. Move it to a change, to see the spectra there.") : null;
  const across = captioned(lower, "", "A block far from the others is the one to look at. Click its dot to choose it.");

  function show() {
    const [runs, block, step] = [allRuns.filter(isShown), blocks[blockMenu.selectedIndex], rounds[slider.value]];
    const { name, meaning: text } = statistics[statisticMenu.selectedIndex] ?? {};
    if (sliding.length) when.textContent = `${Number(slider.value) + 1} of ${rounds.length}, at ${position(step, logs[0].run)}`;
    meaning.textContent = text;
    values.replaceChildren(...readouts(runs, block.prefix, name, step, methods));
    across.title.textContent = `${name} across the blocks`;
    const drawn = spectra.map(({ target }, index) => drawSpectrum(target, runs, block.prefix, matrices[index].kind, step));
    if (course) {
      course.title.textContent = `${name} of ${block.name}, over time`;
      const lines = logs.filter((run) => run.blocks[block.prefix]?.statistics[name]).map((run) => {
        return { run: run.run, x: run.steps, breaks: run.breaks, y: withoutInfinity(run.blocks[block.prefix].statistics[name]), sparse: true, style: "solid", label: name };
      });
      drawn.push(drawSteps(course.target, { lines, height: 260, log_from: 10, cursor: step }));
    }
    return Promise.all([...drawn, drawAcross(across.target, runs, blocks, name, step)]);
  }

  blockMenu.onchange = statisticMenu.onchange = slider.oninput = show;
  return follow(show).then(() =>
    across.target.on("plotly_click", ({ points }) => {
      blockMenu.selectedIndex = points[0].x;
      show();
    }),
  );
}
