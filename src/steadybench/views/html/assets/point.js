// One point: its latency over time, its distribution and its tokens.

function thinningNote(drawn, total, what) {
  if (drawn === total) return "";
  return ` ${drawn.toLocaleString("en")} of ${total.toLocaleString("en")} ${what} are drawn: the fastest and the slowest of each stretch.`;
}

function medianLine(axis, at) {
  const across = axis === "x" ? "y" : "x";
  const line = { color: INK, width: 1, dash: "dash" };
  return { type: "line", line, [`${axis}0`]: at, [`${axis}1`]: at, [`${across}ref`]: "paper", [`${across}0`]: 0, [`${across}1`]: 1 };
}

const POINT_CHARTS = {
  timeline(chart, { timeline: { phases, total }, median }) {
    const scale = scaleFor("s", [median]);
    const times = phases.flatMap(({ y }) => y);
    const traces = phases.map(({ warm, x, y }, index) => ({
      name: warm ? "First call and warm-up" : "Timed calls",
      legendgroup: String(warm),
      showlegend: index < 2,
      mode: times.length > 200 ? "markers" : "lines+markers",
      x,
      y: y.map(scale.of),
      line: { width: 1 },
      marker: { color: COLOURS[warm ? 1 : 0], symbol: warm ? "diamond-open" : "circle", size: times.length > 200 ? 4 : 6 },
      hovertext: y.map((time) => hover(`Trial ${Math.floor(index / 2) + 1}${warm ? ", warm-up" : ""}`, scale.text(time))),
    }));
    const shade = { type: "rect", yref: "paper", y0: 0, y1: 1, fillcolor: "#d55e0014", line: { width: 0 }, layer: "below" };
    const shapes = phases.filter(({ warm }) => warm).map(({ from, to }) => ({ ...shade, x0: from - 0.5, x1: to + 0.5 }));
    const trials = phases.length > 2 ? `${phases.length / 2} trials end to end, each a fresh process. ` : "";
    const layout = {
      xaxis: { title: axisTitle("Call"), showgrid: false },
      yaxis: figureAxis(times.map((time) => [time]), scale, "Latency", { logFrom: 10 }),
      shapes: [...shapes, medianLine("y", scale.of(median))],
    };
    const caption = `${trials}Shaded calls are not counted. The dashed line is the median.`;
    plot(chart, traces, layout, caption + thinningNote(times.length, total, "calls"));
  },

  histogram(chart, { histogram: { edges, counts, log }, median }) {
    const scale = scaleFor("s", [median]);
    const bars = {
      type: "bar",
      x: edges.slice(0, -1).map(scale.of),
      y: counts,
      offset: 0,
      width: counts.map((_, bin) => scale.of(edges[bin + 1] - edges[bin])),
      marker: { color: COLOURS[0], line: { color: "#fff", width: 1 } },
      hovertext: counts.map((count, bin) => hover(`${count} from ${scale.text(edges[bin])} to ${scale.text(edges[bin + 1])}`)),
    };
    const layout = {
      xaxis: log ? figureAxis(edges.map((edge) => [edge]), scale, "Latency", { logFrom: 1 }) : { title: scale.title("Latency") },
      yaxis: { title: axisTitle("Calls"), ...(Math.max(...counts) < 6 && { dtick: 1 }) },
      shapes: [medianLine("x", scale.of(median))],
    };
    const total = counts.reduce((sum, count) => sum + count).toLocaleString("en");
    plot(chart, [bars], layout, `Every timed call (${total}). The dashed line is the median.`);
  },

  tokens(chart, { tokens: { x, y, low, high, total, percentiles } }) {
    const scale = scaleFor("s", y);
    const edge = { x, mode: "lines", line: { width: 0 }, hoverinfo: "skip" };
    const traces = [
      { ...edge, y: low.map(scale.of) },
      { ...edge, y: high.map(scale.of), fill: "tonexty", fillcolor: "#0072b226" },
      {
        x,
        y: y.map(scale.of),
        mode: x.length > 64 ? "lines" : "lines+markers",
        marker: { color: COLOURS[0], size: 5 },
        hovertext: y.map((time, index) => hover(`Token ${x[index]}`, scale.text(time))),
      },
    ];
    const layout = {
      xaxis: { title: axisTitle("New token"), ...(total < 8 && { dtick: 1 }) },
      yaxis: { title: scale.title("Wait"), rangemode: "tozero" },
      showlegend: false,
    };
    const band = percentiles ? "the 10th to the 90th percentile" : "their whole range";
    const caption = `The wait for each token after the first: the median over the calls, and ${band}.`;
    plot(chart, traces, layout, caption + thinningNote(x.length, total, "tokens"));
  },
};

function showDetail(panel, { html, charts }) {
  for (const chart of panel.querySelectorAll(".chart")) {
    resizer.unobserve(chart);
    Plotly.purge(chart);
  }
  panel.innerHTML = html; // from the templates, which have escaped it
  for (const chart of panel.querySelectorAll(".chart")) POINT_CHARTS[chart.dataset.chart](chart, charts);
  for (const row of panel.querySelectorAll(".profile tbody tr")) row.style.setProperty("--share", row.cells[1].textContent);
}

/** `detailOf` gives a point's own data by its number. The address's `#point-N` chooses one, so it can be linked to. */
function setUpPoint(section, { points }, detailOf) {
  const name = (point) => `#${point.number} ${point.label}${point.status === "ok" ? "" : ` (${point.status})`}`;
  const show = () => showDetail(document.getElementById("detail"), detailOf(Number(select.value)));
  const [control, select] = menu("Point", points.map((point) => [point.number, name(point)]), show);
  section.querySelector(".controls")?.append(control);
  const asked = (hash) => points[Number(/^#point-(\d+)$/.exec(hash)?.[1]) - 1];
  const open = (point) => {
    if (!point) return;
    select.value = point.number;
    show();
    section.focus({ preventScroll: true });
    section.scrollIntoView();
  };
  addEventListener("hashchange", () => open(asked(location.hash)));
  addEventListener("point", ({ detail }) => open(points[detail - 1]));
  addEventListener("click", ({ target }) => target.hash === location.hash && open(asked(location.hash)));
  select.value = (asked(document.querySelector(".who a")?.hash) ?? points.find(({ status }) => status === "ok") ?? points[0]).number;
  if (asked(location.hash)) open(asked(location.hash));
  else show();
}
