// Parallel coordinates, from plain lines. Plotly's own need WebGL, which remote desktops and headless browsers lack.

const SHADES = 5;

// A brush holds values and not heights, because heights move as trials come in.
function brushOver(column, [low, high]) {
  const values = column.values.filter((_, run) => column.heights[run] >= low && column.heights[run] <= high);
  const numbers = values.filter((value) => typeof value === "number").sort((a, b) => a - b);
  return values.length ? (value) => values.includes(value) || (typeof value === "number" && value >= numbers[0] && value <= numbers.at(-1)) : null;
}

function describeParallel(data, chart) {
  const { columns, runs } = data, state = stateOf(chart, { brushes: new Map() }), scores = columns.at(-1).heights;
  const passes = (run) => columns.every((column) => state.brushes.get(column.title)?.(column.values[run]) ?? true);
  const shown = (value) => (typeof value === "number" ? rounded(value) : value);
  const lines = (own, color, width, opacity, more = {}) => {
    const points = own.flatMap((run) => [...columns.map((column, x) => ({ run, x, column })), { run }]);
    return {
      x: points.map(({ x }) => x ?? null), y: points.map(({ run, column }) => column?.heights[run] ?? null),
      mode: "lines+markers", line: { color, width }, marker: { color, size: 2 * width + 1 }, opacity, cliponaxis: false,
      hoverinfo: "text", runAt: (index) => runs[points[index].run], ...more,
      hovertext: points.map(({ run, column }) => (column ? hoverLines([runs[run], ...new Set([column, columns.at(-1)].map(
        ({ title, values }) => `${title}: ${shown(values[run])}`))]) : "")),
    };
  };
  const all = [...runs.keys()], kept = all.filter(passes), plainRuns = kept.filter((run) => !lit.has(runs[run]));
  const shadeOf = (run) => Math.min(SHADES - 1, Math.floor(SHADES * (data.higherWins ? scores[run] : 1 - scores[run])));
  const strongest = kept.length > 100 ? 0.4 : 0.8;
  const traces = [
    lines(all.filter((run) => !passes(run)), themed("line"), 1, 0.7, { hoverinfo: "skip" }),
    ...[...Array(SHADES).keys()].map((shade) => lines(
      plainRuns.filter((run) => shadeOf(run) === shade), themed("dim"), 1, strongest * ((shade + 1.5) / (SHADES + 0.5)) ** 1.5)),
    ...kept.filter((run) => lit.has(runs[run])).map((run) => lines([run], lit.get(runs[run]), 2.2, 1, { name: plain(runs[run]) })),
  ].filter((trace) => trace.x.length);

  const upright = (x, y0, y1, line) => ({ type: "line", x0: x, x1: x, y0, y1, line });
  const shapes = columns.flatMap((column, x) => {
    const brush = state.brushes.get(column.title), heights = column.heights.filter((_, run) => brush?.(column.values[run])).sort();
    const mark = { ...upright(x, heights[0] - 0.02, heights.at(-1) + 0.02, { color: themed("accent"), width: 12 }), opacity: 0.3 };
    return [upright(x, 0, 1, { color: themed("dim"), width: 1 }), ...(heights.length ? [mark] : [])];
  });
  const letters = Math.max(6, chart.clientWidth / columns.length / 7.5);
  const annotations = columns.flatMap((column, x) => column.ticks.map(([y, text]) => ({
    x, y, text: plain(text, letters), showarrow: false, bgcolor: `${themed("card").padEnd(7, "f")}cc`, borderpad: 0,
    ...(x === columns.length - 1 ? { xanchor: "right", xshift: -7 } : { xanchor: "left", xshift: 7 }),
  })));
  const redraw = () => drawSoon(chart, () => describeParallel(data, chart));
  return {
    traces,
    layout: {
      shapes, annotations, selections: [], dragmode: touch ? false : "select", selectdirection: "v",
      margin: { l: 14, r: 14, t: 20, b: 34 },
      xaxis: axis({
        type: "linear", range: [-0.15, columns.length - 0.85], showgrid: false, fixedrange: true, tickangle: 0, ticklabeloverflow: "allow",
        tickvals: [...columns.keys()], ticktext: columns.map(({ title }) => wrapped(title, letters)), tickfont: { color: themed("ink") },
      }),
      yaxis: { type: "linear", range: [-0.06, 1.06], visible: false, fixedrange: true },
    },
    on: {
      plotly_selected: (selection) => {
        if (!selection?.range) return;
        const column = columns[state.pressedAt], brush = brushOver(column, selection.range.y.toSorted((a, b) => a - b));
        if (brush) state.brushes.set(column.title, brush);
        else state.brushes.delete(column.title);
        redraw();
      },
    },
    // Plotly tells neither where a vertical selection began, nor of a double click while selecting.
    press: ({ clientX, detail }) => {
      if (detail === 2) { state.brushes.clear(); redraw(); }
      const { left, width } = chart.querySelector(".nsewdrag").getBoundingClientRect();
      const x = ((clientX - left) / width) * (columns.length - 0.7) - 0.15;
      state.pressedAt = Math.max(0, Math.min(columns.length - 1, Math.round(x)));
    },
  };
}

drawFigures("parallel", describeParallel, { followsLight: true });
