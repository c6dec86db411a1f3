// Attempts by worker. Each has a `lane`, a `start` and a `length`, in the chart's `unit`.

drawFigures("timeline", (data, chart) => {
  const narrow = innerWidth < 640, crowded = data.attempts.length > 300;
  const stages = [...new Set(data.attempts.map((attempt) => attempt.stage))];
  const colourOf = (attempt) => (attempt.outcome === "failed" ? themed("bad") : attempt.outcome === "stopped"
    ? themed("faint") : PALETTE[stages.indexOf(attempt.stage) % PALETTE.length]);
  const common = (attempts, name) => ({
    name, y: attempts.map((attempt) => attempt.lane), hoverinfo: "text",
    hovertext: attempts.map((attempt) => hoverLines(attempt.lines)),
  });
  const bars = (outcome, shape) => {
    const attempts = data.attempts.filter((attempt) => attempt.outcome === outcome);
    return {
      ...common(attempts, outcome), type: "bar", orientation: "h", width: 0.74, showlegend: outcome !== "ok",
      base: attempts.map((attempt) => attempt.start), x: attempts.map((attempt) => attempt.length),
      text: attempts.map((attempt) => (attempt.length > data.end / 60 && !shape ? plain(attempt.stage, 30) : "")),
      textposition: "inside", insidetextanchor: "middle", textangle: 0, textfont: { color: "#fff" },
      marker: {
        color: attempts.map(colourOf), line: { color: themed("card"), width: crowded ? 0 : 0.5 },
        pattern: { shape, fillmode: "overlay", fgcolor: themed("card"), size: 6 },
      },
    };
  };
  const marks = (name, attempts, symbol, colour) => ({
    ...common(attempts, name), x: attempts.map((attempt) => attempt.start), mode: "markers", cliponaxis: false,
    marker: { symbol, size: 10, color: colour, line: { color: themed("card"), width: 1 } },
  });
  const traces = [
    bars("ok", ""), bars("running", "."), bars("stopped", "\\"), bars("failed", "/"),
    marks("retry", data.attempts.filter((attempt) => attempt.retry), "triangle-right", themed("ink")),
    marks("reused", data.attempts.filter((attempt) => attempt.outcome === "reused"), "diamond", themed("good")),
  ].filter((trace) => trace.y.length);
  const showlegend = traces.some((trace) => trace.name !== "ok");
  chart.style.height = `${Math.min(900, 70 + 20 * showlegend + data.lanes.length * (data.lanes.length > 12 ? 18 : 32))}px`;
  return {
    traces,
    layout: {
      barmode: "overlay", showlegend, uniformtext: { mode: "hide", minsize: 10 },
      xaxis: axis({ type: "linear", title: titled(data.unit), range: [-data.end / 200, data.end * 1.005] }),
      yaxis: axis({
        type: "linear", range: [data.lanes.length - 0.5, -0.5], showgrid: false, fixedrange: true, ticklabelstandoff: 6,
        tickvals: data.lanes.map((_, lane) => lane), ticktext: data.lanes.map((name) => plain(name, narrow ? 18 : 40)),
      }),
      shapes: data.launches.map((x) => ({
        type: "line", x0: x, x1: x, yref: "paper", y0: 0, y1: 1, line: { color: themed("dim"), width: 1, dash: "dot" },
      })),
    },
  };
});
