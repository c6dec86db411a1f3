// The sweep's metric against one axis.

drawFigures("axes", (data) => {
  const many = data.points.length > 60;
  const dots = (points, colour, size) => ({
    x: points.map((point) => point.x), y: points.map((point) => point.y), mode: "markers", cliponaxis: false,
    marker: { color: colour, size, opacity: many && size < 9 ? 0.55 : 1, line: { color: themed("card"), width: many ? 0 : 1 } },
    error_y: {
      visible: !many, symmetric: false, color: themed("faint"), thickness: 1.5, width: 3,
      array: points.map((point) => point.interval && point.interval[1] - point.y),
      arrayminus: points.map((point) => point.interval && point.y - point.interval[0]),
    },
    hoverinfo: "text", runAt: (index) => points[index].run,
    hovertext: points.map((point) => hoverLines([point.run, `${data.title}: ${point.value}`, `${data.metric}: ${rounded(point.y)}`])),
  });
  const bright = data.points.filter((point) => lit.has(point.run));
  const means = {
    x: data.means.map(([x]) => x), y: data.means.map(([, y]) => y), mode: "markers", hoverinfo: "text",
    marker: { symbol: "line-ew", size: 24, line: { color: themed("ink"), width: 2 } },
    hovertext: data.means.map(([, y]) => `mean: ${rounded(y)}`),
  };
  const ticks = data.ticks.length ? { tickvals: data.ticks.map(([x]) => x), ticktext: data.ticks.map(([, text]) => wrapped(text, 18)) } : {};
  const scale = data.log ? Math.log10 : (x) => x;
  const [low, high] = [Math.min, Math.max].map((end) => scale(data.points.reduce((x, point) => end(x, point.x), data.points[0].x)));
  const room = (high - low || 1) * (data.ticks.length ? 0.5 / data.ticks.length : 0.04);
  return {
    traces: [
      dots(data.points.filter((point) => !lit.has(point.run)), themed("dim"), many ? 5 : 8),
      dots(bright, bright.map((point) => lit.get(point.run)), 11),
      means,
    ],
    layout: {
      xaxis: axis({
        type: data.log ? "log" : "linear", exponentformat: "e", ticklabeloverflow: "allow", range: [low - room, high + room],
        ...(data.log && high - low > 0.9 ? { dtick: high - low > 2 ? Math.ceil((high - low) / 6) : "D2" } : {}), ...ticks,
      }),
      yaxis: axis({ type: "linear", title: titled(data.metric) }),
    },
  };
}, { followsLight: true });
