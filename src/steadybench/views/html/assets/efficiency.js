// How much of the machine's limits each point reaches.

const MOST_BARS = 16;
const SHARE_MEANINGS = {
  "efficiency.mfu": ["Share of the machine's arithmetic that a forward call, a prefill or a training step uses.", (phase) => phase !== "decode"],
  "efficiency.mbu": ["Share of the machine's memory bandwidth that decoding uses.", (phase) => phase === "decode"],
};

function drawShares(chart, name) {
  const [meaning, isItsPhase] = SHARE_MEANINGS[name];
  const all = chosen.filter((point) => name in point.figures).sort((a, b) => b.figures[name][0] - a.figures[name][0]);
  const points = all.slice(0, MOST_BARS);
  const scale = scaleFor("share", []);
  const shares = points.map((point) => scale.of(point.figures[name][0]));
  const bound = (point) => Object.entries(point.bounds).find(([phase]) => isItsPhase(phase))?.[1];
  chart.style.height = `${60 + 40 * points.length}px`;
  const bars = {
    type: "bar",
    orientation: "h",
    x: shares,
    y: points.map((_, row) => row),
    width: 0.34,
    text: points.map((point, row) => literal(`${shares[row].toFixed(1)}%${bound(point) ? `, ${bound(point)}-bound` : ""}`)),
    textposition: "outside",
    constraintext: "none",
    cliponaxis: false,
    marker: { color: COLOURS[0] },
    hovertext: points.map((point) => hover(`#${point.number} ${point.label}`)),
    customdata: points.map((point) => point.number),
  };
  const annotations = points.map((point, row) => ({
    text: literal(shortened(`#${point.number} ${point.label}`, roomIn(chart) + 10)),
    ...{ x: 0, y: row - 0.17, xanchor: "left", yanchor: "bottom", showarrow: false, font: { size: 11, color: GREY } },
  }));
  const xaxis = { range: [0, Math.max(100, 1.6 * Math.max(0, ...shares))], tickvals: [0, 25, 50, 75, 100], ticksuffix: "%" };
  const yaxis = { range: [points.length - 0.6, -0.7], showticklabels: false, showgrid: false };
  const left = all.length > points.length ? ` The highest ${points.length} of ${all.length}; the table has them all.` : "";
  plot(chart, [bars], { xaxis, yaxis, annotations }, meaning + left);
}

function setUpEfficiency(section) {
  const names = data.views.efficiency;
  const charts = names.map((name) => addFigure(section.querySelector(".charts"), data.metrics[name].label));
  return () => charts.forEach((chart, index) => drawShares(chart, names[index]));
}
