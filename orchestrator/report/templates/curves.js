// Any metric against the step, with all runs overlaid. A null is a gap.

const CHARTS_A_PAGE = 6, MOST_TOGETHER = 10, MOST_GREY_POINTS = 12000;

function smoothed(values, weight) {
  let total = 0, share = 0;
  return values.map((value) => {
    if (value === null) return null;
    total = total * weight + value;
    share = share * weight + 1;
    return total / share;
  });
}

const isAlone = (y, index) => y[index] !== null && (y[index - 1] ?? null) === null && (y[index + 1] ?? null) === null;
const isDotted = (y) => y.every((value, index) => value === null || isAlone(y, index));

// Dots joined by a dotted line were measured now and then. Only a solid line says that every step was measured.
function lineTraces(series, colour, weight, more = {}) {
  const { x, line } = series, measured = series.y.filter((value) => value !== null).length;
  const dotted = isDotted(series.y);
  const y = weight && !dotted ? smoothed(series.y, weight) : series.y;
  const sizes = y.map((_, index) => (isAlone(y, index) || measured <= 12 ? 6 : 0));
  const aid = { x, mode: "lines", hoverinfo: "skip", showlegend: false };
  return [
    y !== series.y && { ...aid, y: series.y, opacity: 0.2, line: { color: colour, width: 1 } },
    dotted && { ...aid, y, connectgaps: true, opacity: 0.7, line: { color: colour, width: 1.2, dash: "dot" } },
    {
      x, y, name: plain(line.name), mode: sizes.some(Boolean) ? "lines+markers" : "lines", connectgaps: false, cliponaxis: false,
      line: { color: colour, width: 1.7, dash: line.parent ? "dash" : "solid" }, marker: { size: sizes, opacity: 1, line: { width: 0 } },
      hoverinfo: "text", hovertext: [...y.keys()].map(hoverText(series)), ...more,
    },
  ].filter(Boolean);
}

function hoverText({ x, y, line }) {
  const name = hoverLines([line.name]);
  return (index) => ((y[index] ?? null) === null ? "" : `${name}<br>${line.unit} ${x[index]}: ${rounded(y[index])}`);
}

// Hundreds of traces are slow, so the runs that are not highlighted share one.
function greyTraces(all, weight) {
  const x = [], y = [], hovertext = [], runs = [], most = Math.max(8, MOST_GREY_POINTS / all.length);
  for (const series of all) {
    const dotted = isDotted(series.y), values = weight && !dotted ? smoothed(series.y, weight) : series.y;
    const indices = [...values.keys()].filter((index) => !dotted || values[index] !== null);
    const stride = Math.ceil(indices.length / most), text = hoverText(series);
    const kept = indices.filter((index, place) => values[index] === null || place % stride === 0 || place === indices.length - 1);
    for (const index of [...kept, -1]) {
      x.push(series.x[index] ?? null);
      y.push(values[index] ?? null);
      hovertext.push(text(index));
      runs.push(series.line.runs[0]);
    }
  }
  const alone = [...y.keys()].filter((index) => isAlone(y, index)), opacity = all.length > 50 ? 0.6 : 1;
  return [
    { x, y, hovertext, hoverinfo: "text", mode: "lines", opacity, line: { color: themed("faint"), width: 1 }, runAt: (index) => runs[index] },
    { x: alone.map((index) => x[index]), y: alone.map((index) => y[index]), hoverinfo: "skip", mode: "markers", marker: { color: themed("faint"), size: 4 } },
  ];
}

function showCurves(box) {
  const data = dataOf(box), control = (name) => box.querySelector(`[name=${name}]`);
  const [grid, legend, more] = [".grid", ".legend", ".more"].map((name) => box.querySelector(name));
  const nameOf = (chart) => `${chart.stage} ${chart.metric}`.trim();
  const seriesOf = (chart) => chart.series.map(([line, steps, y]) => ({ line: data.lines[line], x: data.steps[steps], y }));
  const isLit = (series) => series.line.runs.some((run) => lit.has(run));
  const state = stateOf(box, { limit: CHARTS_A_PAGE, figures: new Map() });
  const keyOf = (chart) => chart && `${nameOf(chart)} by ${data.lines[chart.series[0][0]].unit}`;

  function layoutOf(all) {
    const steps = all.reduce((most, { x }) => Math.max(most, x.at(-1) - x[0]), 0);
    const whole = steps < 6 && all.every(({ x }) => x.every(Number.isInteger));
    return {
      xaxis: axis({ type: "linear", title: titled(all[0]?.line.unit ?? "step"), ...(whole ? { dtick: 1 } : {}) }),
      yaxis: axis({ type: control("log").checked ? "log" : "linear", uirevision: `log ${control("log").checked}` }),
    };
  }

  function overlay(chart) {
    const all = seriesOf(chart), weight = Number(control("smoothing").value), grey = all.filter((series) => !isLit(series));
    const colourOf = ({ line }) => (line.runs.length > 1 ? themed("dim") : lit.get(line.runs[0]));
    const bright = all.filter(isLit).reverse().flatMap((series) => lineTraces(series, colourOf(series), weight));
    return { traces: [...(grey.length ? greyTraces(grey, weight) : []), ...bright], layout: layoutOf(all) };
  }

  function together(charts) {
    const all = charts.flatMap((chart) => seriesOf(chart).filter(isLit).map((series) => (
      { ...series, line: { ...series.line, name: `${nameOf(chart)} · ${series.line.name}` } })));
    const traces = all.flatMap((series, index) => lineTraces(
      series, PALETTE[index % PALETTE.length], Number(control("smoothing").value), { name: wrapped(series.line.name, innerWidth / 9) }));
    return { traces, layout: { ...layoutOf(all), showlegend: true, uirevision: charts.map(nameOf).join() } };
  }

  // `a b` finds the names that hold both, and `a | b` those that hold either.
  function found() {
    const query = control("metric").value.trim(), exact = data.charts.filter((chart) => nameOf(chart) === query);
    const choices = query.split("|").map(wordsOf).filter((words) => words.length);
    const holds = (chart) => choices.some((words) => words.every((word) => nameOf(chart).toLowerCase().includes(word)));
    return [...new Set([...exact, ...data.charts.filter((chart) => !choices.length || holds(chart))])];
  }

  function show() {
    const charts = found(), joined = control("together").checked, { limit, figures: before } = state;
    const shown = charts.slice(0, joined ? Math.min(limit, MOST_TOGETHER) : limit);
    const drawn = joined && shown.length ? [null] : shown;
    const figures = state.figures = new Map(drawn.map((chart) => [keyOf(chart), before.get(keyOf(chart)) ?? element(
      "figure", { className: chart ? "" : "together" },
      chart ? element("figcaption", {}, chart.stage && element("small", {}, chart.stage), chart.metric) : "",
      element("div", { className: "chart" }))]));
    for (const [key, figure] of before) if (!figures.has(key)) Plotly.purge(figure.lastChild);
    grid.replaceChildren(...(shown.length ? figures.values() : [element("p", { className: "note" }, "No metric has that name.")]));
    for (const chart of drawn) {
      const figure = figures.get(keyOf(chart));
      drawSoon(figure.lastChild, () => (chart ? overlay(chart) : together(shown)));
      if (before.has(keyOf(chart)) && before.size !== figures.size && figure.lastChild.data) Plotly.Plots.resize(figure.lastChild);
    }
    more.hidden = joined || charts.length <= limit;
    more.textContent = `Show more (${charts.length - limit} left)`;
  }

  function showLegend() {
    const few = data.runs.length <= PALETTE.length, others = data.runs.filter((run) => !lit.has(run));
    const chips = data.runs.filter((run) => few || lit.has(run)).map((run) => {
      const chip = element("button", { type: "button", title: run, onclick: () => setLit([run], !lit.has(run)) }, run);
      chip.setAttribute("aria-pressed", lit.has(run));
      chip.style.setProperty("--run", lit.get(run) ?? "var(--faint)");
      return chip;
    });
    const add = element("select", { ariaLabel: "Highlight a run", onchange: () => setLit([others[add.selectedIndex - 1]], true) },
      ...[`${others.length} more in grey…`, ...others].map((run) => element("option", {}, run)));
    legend.replaceChildren(...chips, ...(few || !others.length ? [] : [add]));
    legend.hidden = data.runs.length < 2;
  }

  control("metric").placeholder = data.charts.length > 1 ? `Find among ${data.charts.length} metrics` : "Find a metric";
  box.querySelector("datalist").append(...data.charts.map((chart) => element("option", { value: nameOf(chart) })));
  control("metric").addEventListener("input", () => { state.limit = CHARTS_A_PAGE; show(); });
  for (const name of ["smoothing", "log", "together"]) control(name).addEventListener("input", show);
  more.addEventListener("click", () => { state.limit += CHARTS_A_PAGE; show(); });
  onLight.push(showLegend, show);
}

starters.push(() => document.querySelectorAll(".curves").forEach(showCurves));
