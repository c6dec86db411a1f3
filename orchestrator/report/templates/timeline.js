// Attempts by worker. Each has a `lane`, a `start` and a `length`, in the chart's `unit`.

drawFigures("timeline", (data, chart) => {
  const narrow = innerWidth < 640, crowded = data.attempts.length > 300;
  const stages = [...new Set(data.attempts.toSorted((a, b) => b.length - a.length).map((attempt) => attempt.stage))];
  // The stages with the longest attempts get the strong colours.
  const colourOf = ({ stage }) => PALETTE[stages.indexOf(stage) % PALETTE.length] + (stages.indexOf(stage) < PALETTE.length ? "" : "80");
  const common = (attempts, name) => ({
    name, y: attempts.map((attempt) => attempt.lane), hoverinfo: "text",
    hovertext: attempts.map((attempt) => hoverLines(attempt.lines)),
  });
  const bars = (outcome, colour, shape) => {
    const attempts = data.attempts.filter((attempt) => attempt.outcome === outcome);
    return {
      ...common(attempts, outcome), type: "bar", orientation: "h", width: 0.74, showlegend: outcome !== "ok" && outcome !== "failed",
      base: attempts.map((attempt) => attempt.start), x: attempts.map((attempt) => attempt.length),
      text: attempts.map((attempt) => (attempt.length > data.end / 60 && !shape ? plain(attempt.stage, 30) : "")),
      textposition: "inside", insidetextanchor: "middle", textangle: 0, textfont: { color: "#fff" },
      marker: {
        color: colour ?? attempts.map(colourOf), line: { color: themed("card"), width: crowded ? 0 : 0.5 },
        ...(shape ? { pattern: { shape, fillmode: "overlay", fgcolor: themed("card"), size: 6 } } : {}),
      },
    };
  };
  // A mark shows however short its attempt was.
  const marks = (name, attempts, symbol, colour, along = 0) => ({
    ...common(attempts, name), x: attempts.map((attempt) => attempt.start + along * attempt.length), mode: "markers", cliponaxis: false,
    marker: { symbol, size: 10, color: colour, line: { color: themed("card"), width: 1 } },
  });
  const traces = [
    bars("ok"), bars("running", themed("warn"), "."), bars("stopped", themed("faint"), "\\"), bars("failed", themed("bad"), "/"),
    marks("failed", data.attempts.filter((attempt) => attempt.outcome === "failed"), "x", themed("bad"), 1),
    marks("retry", data.attempts.filter((attempt) => attempt.retry), "triangle-right", themed("ink")),
    marks("reused", data.attempts.filter((attempt) => attempt.outcome === "reused"), "diamond", themed("good")),
  ].filter((trace) => trace.y.length);
  const done = stages.filter((stage) => data.attempts.some((attempt) => attempt.stage === stage && attempt.outcome === "ok"));
  const names = done.slice(0, 30).map((stage) => element("span", { style: `--run: ${colourOf({ stage })}` }, stage));
  if (!chart.nextElementSibling.matches(".legend")) chart.after(element("div", { className: "legend" }));
  chart.nextElementSibling.replaceChildren(...names);
  const showlegend = traces.some((trace) => trace.name !== "ok");
  chart.style.height = `${Math.min(900, 70 + 20 * showlegend + data.lanes.length * (data.lanes.length > 12 ? 18 : 32))}px`;
  return {
    traces,
    layout: {
      barmode: "overlay", showlegend, uniformtext: { mode: "hide", minsize: 10 },
      xaxis: axis({ type: "linear", title: titled(data.unit), range: [-data.end / 200, data.end * 1.005] }),
      yaxis: axis({
        type: "linear", range: [data.lanes.length - 0.5, -0.5], showgrid: false, fixedrange: true,
        tickvals: data.lanes.map((_, lane) => lane), ticktext: data.lanes.map((name) => plain(name, narrow ? 18 : 40)),
      }),
      shapes: data.launches.map((x) => ({
        type: "line", x0: x, x1: x, yref: "paper", y0: 0, y1: 1, line: { color: themed("dim"), width: 1, dash: "dot" },
      })),
    },
  };
});
