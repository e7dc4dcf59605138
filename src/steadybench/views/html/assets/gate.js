// A gate's verdicts or a tune's points, as intervals against their thresholds.

const VERDICT_MARKS = {
  pass: [COLOURS[0], "circle"],
  improvement: [COLOURS[2], "diamond"],
  inconclusive: [COLOURS[4], "square-open"],
  regression: [COLOURS[1], "x"],
  leader: [COLOURS[2], "diamond"],
  finalist: [COLOURS[0], "circle"],
};

function signedPercent(change) {
  return change.toLocaleString("en", { style: "percent", signDisplay: "exceptZero", maximumFractionDigits: 1 });
}

function drawGate(chart, rows) {
  // One interval of a few pairs can be so wide that all else would shrink to a dot. It runs off the edge instead.
  const reach = 3 * Math.max(...rows.flatMap(({ change, limit }) => [Math.abs(change), Math.abs(limit)]));
  const ends = rows.flatMap(({ change, low, high, limit }) => [change, low ?? 0, high ?? 0, 1.5 * limit, -limit]);
  const [left, right] = [Math.max(-reach, Math.min(...ends)), Math.min(reach, Math.max(...ends))];
  const range = [left - (right - left) * 0.05, right + (right - left) * 0.05];
  const traces = [...Map.groupBy(rows.keys(), (row) => rows[row].verdict)].map(([verdict, members]) => {
    const [color, symbol] = VERDICT_MARKS[verdict] ?? [GREY, "circle"];
    const figures = members.map((row) => [rows[row].change, rows[row].low, rows[row].high]);
    return {
      name: literal(verdict),
      mode: "markers",
      x: figures.map(([change]) => change),
      y: members,
      error_x: { ...errorBars(figures, { of: Number }, color), thickness: 2, width: 5 },
      marker: { color, symbol, size: 11, line: { width: symbol.endsWith("open") ? 2 : 0 } },
      hovertext: figures.map(([change, low, high]) =>
        hover(signedPercent(change), low === null ? "too few pairs for an interval" : `${signedPercent(low)} to ${signedPercent(high)}`),
      ),
    };
  });
  const shapes = rows.flatMap(({ limit }, row) => {
    const band = { y0: row - 0.6, y1: row + 0.4, x0: limit, layer: "below" };
    return [
      { ...band, type: "rect", x1: range[Number(limit > 0)], fillcolor: "#d55e0014", line: { width: 0 } },
      { ...band, type: "line", x1: limit, line: { color: COLOURS[1], width: 1, dash: "dot" } },
    ];
  });
  const annotations = rows.map(({ metric, point, change }, row) => ({
    text: literal(shortened(`${point ? `${point} · ` : ""}${metric} ${signedPercent(change)}`, roomIn(chart) + 8)),
    ...{ xref: "paper", x: 0, y: row - 0.14, xanchor: "left", yanchor: "bottom", showarrow: false },
  }));
  chart.style.height = `${100 + 52 * rows.length}px`;
  plot(chart, traces, {
    xaxis: { range, tickformat: "+~%", zeroline: true, zerolinecolor: GREY, title: axisTitle(chart.dataset.axis) },
    yaxis: { range: [rows.length - 0.6, -0.6], visible: false, fixedrange: true },
    showlegend: true,
    shapes,
    annotations,
  });
}
