// Connects the page's controls, and turns each element with `data-widget` and JSON inside into its widget.

const STEPS_AROUND = 25; // on each side of a finding, when the charts zoom to it

function chart(parent, { data, layout }) {
  for (const side of ["x", "y"]) {
    const guides = layout.shapes.filter((shape) => !shape[`${side}ref`]).map((shape) => shape[`${side}0`]);
    const own = layout[`${side}axis`];
    layout[`${side}axis`] = { ...axisFor([...data.flatMap((trace) => trace[side]), ...guides], own.type, 3), fixedrange: false, ...own };
  }
  return draw(parent.appendChild(element("div")), data, layout);
}

const switches = [...document.querySelectorAll("input[data-run]")];
const readSwitches = () => changeView({ hidden: new Set(switches.filter((box) => !box.checked).map((box) => Number(box.dataset.run))) });
for (const box of switches) {
  box.parentElement.onpointerenter = () => changeView({ pointed: Number(box.dataset.run) });
  box.parentElement.onpointerleave = () => changeView({ pointed: null });
  box.onchange = readSwitches;
  box.parentElement.ondblclick = () => {
    switches.forEach((other) => (other.checked = other === box));
    readSwitches();
  };
}
document.getElementById("all-runs")?.addEventListener("click", () => {
  switches.forEach((box) => (box.checked = true));
  readSwitches();
});

const reset = document.getElementById("reset-zoom");
if (reset) {
  reset.onclick = () => changeView({ zoom: null });
  follow(() => (reset.disabled = !view.zoom));
}
for (const link of document.querySelectorAll("a[data-step]")) {
  const step = Number(link.dataset.step);
  link.onclick = () => void changeView({ zoom: [Math.max(step - STEPS_AROUND, SHARED.first - 1), Math.min(step + STEPS_AROUND, SHARED.last + 1)] });
}

(async () => {
  for (const parent of document.querySelectorAll("[data-widget]")) {
    await { chart, steps, menu, layers, browser }[parent.dataset.widget](parent, JSON.parse(parent.firstElementChild.textContent));
    await new Promise((resume) => setTimeout(resume)); // lets the browser paint what is ready
  }
  document.body.dataset.drawn = "all";
})();
