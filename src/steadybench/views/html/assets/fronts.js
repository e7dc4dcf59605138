// Speed against memory and against quality. A front is drawn only through points that did the same work.

/** The points that no other beats in both latency and `name`, the fastest first. */
function paretoFront(points, name, higher) {
  const cost = (point) => point.figures[name][0] * (higher ? -1 : 1);
  const front = [];
  for (const point of [...points].sort((a, b) => a.figures.latency[0] - b.figures.latency[0] || cost(a) - cost(b))) {
    if (!front.length || cost(point) < cost(front.at(-1))) front.push(point);
  }
  return front;
}

function drawFront(chart, { metrics }, name, kinship) {
  const points = chosen.filter((point) => point.figures.latency && point.figures[name]);
  const groups = [...Map.groupBy(points, (point) => point[kinship][0]).values()];
  const coloured = toColour(groups, (members) => members.length);
  const x = scaleFor("s", points.map((point) => point.figures.latency[0]));
  const y = scaleFor(metrics[name].unit, points.map((point) => point.figures[name][0]));
  const few = points.length <= 24;
  const marks = (members, color, symbol, more) => ({
    mode: few ? "markers+text" : "markers",
    x: members.map((point) => x.of(point.figures.latency[0])),
    y: members.map((point) => y.of(point.figures[name][0])),
    text: members.map((point) => `#${point.number}`),
    textposition: "top right",
    cliponaxis: false,
    textfont: { size: 11, color: GREY },
    marker: { color, symbol, size: few ? 10 : 7 },
    hovertext: members.map((point) =>
      hover(`#${point.number} ${point.label}`, x.text(point.figures.latency[0]), y.text(point.figures[name][0])),
    ),
    customdata: members.map((point) => point.number),
    ...(few && { error_x: errorBars(members.map((point) => point.figures.latency), x, `${color}70`) }),
    ...(few && { error_y: errorBars(members.map((point) => point.figures[name]), y, `${color}70`) }),
    showlegend: false,
    ...more,
  });
  const rest = groups.filter((members) => !coloured.includes(members)).flat();
  const traces = coloured.flatMap((members, slot) => {
    const front = paretoFront(members, name, metrics[name].higher);
    const legendgroup = String(slot);
    return [
      marks(members.filter((point) => !front.includes(point)), COLOURS[slot], `${SHAPES[slot]}-open`, { legendgroup }),
      marks(front, COLOURS[slot], SHAPES[slot], {
        mode: few ? "lines+markers+text" : "lines+markers",
        line: { shape: "hv", width: 1.5 },
        name: literal(shortened(members[0][kinship][1], roomIn(chart))),
        showlegend: groups.length > 1,
        meta: "front",
        legendgroup,
      }),
    ];
  });
  const caption = [
    `Toward the ${metrics[name].higher ? "upper" : "lower"} left is better.`,
    "Filled marks are the front: no point that did the same work has a better median in both.",
    rest.length ? `Grey marks are ${groups.length - COLOURS.length} more workloads; filter the table to see their fronts.` : "",
    few && points.length ? barsNote(points) : "",
  ];
  const layout = {
    xaxis: figureAxis(points.map((point) => point.figures.latency), x, "Latency"),
    yaxis: figureAxis(points.map((point) => point.figures[name]), y, metrics[name].label, { fromZero: false }),
  };
  makeRoomForLegend(chart, traces.filter((trace) => trace.showlegend).map((trace) => trace.name));
  plot(chart, [marks(rest, "#c5cbd3", "circle"), ...traces], layout, caption.join(" "));
}

function setUpFronts(section) {
  // A smaller model is less work, but its scores show what that costs. So models meet on the front of quality.
  const kinds = [["memory", "work"], ["quality", "inputs"]].filter(([view]) => data.views[view].length);
  return kinds.map(([view, kinship]) => {
    const chart = addFigure(section.querySelector(".charts"), `Speed against ${view}`);
    const draw = () => drawFront(chart, data, select.value, kinship);
    const [control, select] = menu("Metric", data.views[view].map((name) => [name, data.metrics[name].label]), draw);
    chart.before(element("div", { className: "controls" }, control));
    return draw;
  });
}
