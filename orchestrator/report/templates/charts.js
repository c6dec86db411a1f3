// What all charts share: colours, safe labels, the highlighted runs, and drawing without blocking the page.

const PALETTE = ["#3b76e8", "#ee7d22", "#1fa67a", "#a463e0", "#e0569b", "#19a7c4", "#c9a400", "#9a6b4f", "#7f9c24", "#6672a8"];
const touch = matchMedia("(pointer: coarse)").matches;

const themed = (name) => getComputedStyle(document.documentElement).getPropertyValue(`--${name}`).trim();
const dataOf = (element) => JSON.parse(element.querySelector("script").textContent);
const rounded = (value) => String(Number.isInteger(value) ? value : Number(value.toPrecision(4)));

// Plotly reads tags and links in its labels. Every text of a user's goes through here, and none is a hovertemplate.
function plain(text, most = 90) {
  const short = text.length > most ? `${text.slice(0, most - 1)}…` : text;
  return short.replaceAll("&", "&amp;").replaceAll("<", "&lt;").replaceAll(">", "&gt;");
}

// A name is broken into lines and never cut, because its end is often all that tells it from the next.
function wrapped(text, width, most = Infinity) {
  const pieces = text.match(new RegExp(`.{1,${Math.floor(width)}}`, "gsu")) ?? [];
  return pieces.slice(0, most).map((piece) => plain(piece, Infinity)).join("<br>");
}

function hoverLines(lines) {
  return lines.filter(Boolean).map((line) => wrapped(line, innerWidth < 640 ? 36 : 60, 6)).join("<br>");
}

function element(tag, properties = {}, ...children) {
  const made = Object.assign(document.createElement(tag), properties);
  made.append(...children);
  return made;
}

// The colour of each highlighted run, and what to do when that changes.
const lit = new Map();
const onLight = [], onTheme = [];
let hasChosen = false;

function setLit(runs, on) {
  hasChosen = true;
  light(runs, on);
}

function light(runs, on) {
  for (const run of runs) {
    const free = PALETTE.find((colour) => ![...lit.values()].includes(colour));
    if (!on) lit.delete(run);
    else if (!lit.has(run)) lit.set(run, free ?? PALETTE[lit.size % PALETTE.length]);
  }
  for (const listener of onLight) listener();
}

function axis(more) {
  return { gridcolor: themed("line"), zeroline: false, automargin: true, exponentformat: "SI", minorloglabels: "complete", fixedrange: touch, ticklabelstandoff: 3, ...more };
}

const titled = (text) => ({ text: plain(text, 44), standoff: 6, font: { size: 11 } });

// A zoom outlasts a new drawing, and Plotly's own selection does not.
let drawings = 0;

function draw(chart, { traces, layout, on = {}, press = null }) {
  const font = { family: getComputedStyle(document.body).fontFamily, size: 11, color: themed("dim") };
  const hoverlabel = { bgcolor: themed("card"), bordercolor: themed("faint"), font: { ...font, color: themed("ink") }, align: "left" };
  const first = !chart.data;
  Plotly.react(chart, traces, {
    font, hoverlabel, margin: { l: 40, r: 14, t: 12, b: 34 }, paper_bgcolor: themed("card"), plot_bgcolor: themed("card"),
    showlegend: false, hovermode: "closest", dragmode: touch ? false : "zoom",
    uirevision: 1, selectionrevision: ++drawings, ...layout,
    legend: { orientation: "h", x: 0, y: 1, yanchor: "bottom" },
  }, {
    // Naming the buttons leaves out the one that uploads a chart.
    modeBarButtons: [["toImage", "resetScale2d"]], showSendToCloud: false, displaylogo: false, showTips: false,
    displayModeBar: touch ? false : "hover", responsive: true,
  });
  // A chart that outlives its content may have more room or less.
  const { width, height } = chart.querySelector(".main-svg").getBoundingClientRect();
  if (!first && width && Math.abs(width - chart.clientWidth) + Math.abs(height - chart.clientHeight) > 2) Plotly.Plots.resize(chart);
  chart.onmousedown = press;
  for (const [name, listener] of Object.entries(on)) {
    chart.removeAllListeners(name);
    chart.on(name, listener);
  }
  if (first) {
    chart.on("plotly_click", ({ points: [point] }) => {
      const run = point.data.runAt?.(point.pointNumber);
      if (run !== undefined && !touch) setLit([run], !lit.has(run));
    });
  }
}

// One chart a turn, those on the screen first, so that typing and scrolling never wait for all of them.
const waiting = new Map();

function drawSoon(chart, describe) {
  if (!waiting.size) setTimeout(drawNext);
  waiting.set(chart, describe);
  document.body.setAttribute("aria-busy", "true");
}

function drawNext() {
  const onScreen = (chart) => {
    const { top, bottom } = chart.getBoundingClientRect();
    return bottom > 0 && top < innerHeight;
  };
  const charts = [...waiting.keys()], chart = charts.find(onScreen) ?? charts[0], describe = waiting.get(chart);
  waiting.delete(chart);
  if (waiting.size) setTimeout(drawNext);
  else document.body.removeAttribute("aria-busy");
  if (chart.isConnected) draw(chart, describe());
}

function drawFigures(kind, describe, { followsLight = false } = {}) {
  starters.push(() => {
    for (const figure of document.querySelectorAll(`figure[data-kind=${kind}]`)) {
      const data = dataOf(figure), chart = figure.querySelector(".chart");
      const redraw = () => drawSoon(chart, () => describe(data, chart));
      (followsLight ? onLight : onTheme).push(redraw);
      redraw();
    }
  });
}

starters.push(() => {
  for (const box of document.querySelectorAll(".light")) {
    const runs = JSON.parse(box.dataset.runs);
    box.addEventListener("change", () => setLit(runs, box.checked));
    onLight.push(() => {
      const colour = runs.map((run) => lit.get(run)).find(Boolean);
      if (colour || box.checked) box.style.setProperty("--run", colour ?? "");
      box.checked = Boolean(colour);
    });
  }
});

// The best runs are highlighted until the reader chooses others.
function start() {
  onLight.length = onTheme.length = 0;
  for (const starter of starters) starter();
  const best = hasChosen ? [...lit.keys()] : JSON.parse(document.querySelector("main").dataset.lit);
  for (const run of lit.keys()) if (!best.includes(run)) lit.delete(run);
  light(best, true);
}

matchMedia("(prefers-color-scheme: dark)").addEventListener("change", () => [...onTheme, ...onLight].forEach((listener) => listener()));
