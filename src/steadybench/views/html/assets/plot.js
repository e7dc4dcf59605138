// What all charts share. The scripts of this folder are joined into one module, in the order that page.py lists.

// Okabe and Ito's colours, which stay distinct under colour blindness. Shapes tell the series apart in grey print.
const COLOURS = ["#0072b2", "#d55e00", "#009e73", "#cc79a7", "#e69f00", "#56b4e9", "#000000", "#8a7d00"];
const SHAPES = ["circle", "square", "diamond", "triangle-up", "triangle-down", "cross", "x", "star"];
const INK = "#1c2430";
const GREY = "#66707e";

/** Strings among the children become text, never markup. */
function element(tag, properties = {}, ...children) {
  const made = Object.assign(document.createElement(tag), properties);
  made.append(...children);
  return made;
}

/** A labelled menu of [value, text] pairs. */
function menu(label, options, onchange) {
  const select = element("select", { onchange }, ...options.map(([value, text]) => new Option(text, value)));
  return [element("label", {}, element("span", {}, label), select), select];
}

/** Plotly reads tags and entities in every label, so all text passes through here on its way there. */
function literal(text) {
  return String(text).replaceAll("&", "&amp;").replaceAll("<", "&lt;").replaceAll(">", "&gt;");
}

function shortened(text, most) {
  return text.length <= most ? text : `${text.slice(0, Math.ceil(most / 2) - 1)}…${text.slice(-Math.floor(most / 2))}`;
}

function hover(...lines) {
  return lines.filter(Boolean).map(literal).join("<br>");
}

function metricTitle({ label, unit }) {
  return unit.includes("/") ? `${label} (${unit})` : label;
}

function axisTitle(text) {
  return { text: literal(text), standoff: 8, font: { size: 12, color: GREY } };
}

/** The unit that suits these values: `of` converts to it, `text` writes a value, `title` names an axis. */
function scaleFor(unit, values) {
  const largest = Math.max(0, ...values);
  const scales = data.scales[unit] ?? [[unit, 1]];
  const [name, size] = scales.find(([, size]) => largest >= 2 * size) ?? scales.at(-1);
  return {
    of: (value) => value / size,
    text: (value) => `${(value / size).toLocaleString("en", { maximumSignificantDigits: 4 })} ${name}`.trim(),
    title: (label) => axisTitle(name ? `${label} (${name})` : label),
  };
}

/** Figures are [value, low, high]. */
function errorBars(figures, scale, color) {
  return {
    array: figures.map(([value, , high]) => scale.of((high ?? value) - value)),
    arrayminus: figures.map(([value, low]) => scale.of(value - (low ?? value))),
    color,
    thickness: 1,
    width: 3,
  };
}

function barsNote(points) {
  const several = points.filter((point) => point.trials > 1).length;
  if (several === points.length) return "Bars are 95% intervals over trials, or span the trials where those are too few and far apart.";
  const single = "show where most calls of one trial lie; a rerun can differ by more, and scenario.trials=5 shows how far.";
  return several ? `Bars are 95% intervals where a point has several trials. The others ${single}` : `Bars ${single}`;
}

/** As many characters as fit across a chart. */
function roomIn(chart) {
  return Math.floor(chart.clientWidth / 7) - 12;
}

/** A new figure in a section's grid. Returns its chart. */
function addFigure(parent, title) {
  const chart = element("div", { className: "chart" });
  parent.append(element("figure", {}, element("h3", {}, title), chart, element("figcaption")));
  return chart;
}

/** A trace's `customdata` are the numbers of its points, which a click opens. */
function plot(chart, traces, layout, caption) {
  const axis = { gridcolor: "#e8ebef", linecolor: "#aab2bd", zeroline: false, automargin: true, showline: true, ticks: "outside", ticklen: 3, tickcolor: "#aab2bd" };
  const isNew = !chart.data;
  const figure = chart.closest("figure");
  if (caption !== undefined) figure.querySelector("figcaption").textContent = caption;
  Object.assign(chart, { role: "img", ariaLabel: figure.querySelector("h3, figcaption").textContent });
  Plotly.react(
    chart,
    traces.map((trace) => ({ hoverinfo: "text", ...trace })),
    {
      font: { family: getComputedStyle(chart).fontFamily, size: 12, color: INK },
      margin: { l: 8, r: 12, t: 8, b: 8 },
      legend: { orientation: "h", x: 0, y: 1.02, yanchor: "bottom", font: { size: 11 } },
      hoverlabel: { bgcolor: "#fff", font: { color: INK }, align: "left" },
      hovermode: "closest",
      dragmode: matchMedia("(pointer: coarse)").matches ? false : "zoom", // a finger must still scroll the page
      width: chart.clientWidth,
      height: chart.clientHeight,
      ...layout,
      xaxis: { ...axis, ...layout.xaxis },
      yaxis: { ...axis, ...layout.yaxis },
    },
    { displayModeBar: false, typesetMath: false },
  );
  if (!isNew) return;
  chart.on("plotly_click", ({ points: [mark] }) => mark.customdata && dispatchEvent(new CustomEvent("point", { detail: mark.customdata })));
  resizer.observe(chart);
}

function fit(chart) {
  const width = chart.clientWidth;
  if (width && chart.layout && chart.layout.width !== width) Plotly.relayout(chart, { width });
}

const resizer = new ResizeObserver((entries) => entries.forEach(({ target }) => fit(target)));

/** An axis for figures. The interval of two noisy trials can dwarf all else, so a bar may run off the edge. */
function figureAxis(figures, scale, label, { fromZero = true, logFrom = 30 } = {}) {
  const title = scale.title(label);
  if (!figures.length) return { title };
  const values = figures.map(([value]) => scale.of(value));
  const ends = figures.flat().filter((end) => end !== null).map(scale.of);
  const [least, most] = [Math.min(...values), Math.max(...values)];
  const reach = Math.max(most - least, Math.abs(most) / 2);
  const [low, high] = [Math.max(Math.min(...ends), least - reach), Math.min(Math.max(...ends), most + reach)];
  if (least > 0 && most > logFrom * least) {
    const range = [Math.log10(Math.max(low, least / 2) / 1.2), Math.log10(high * 1.2)];
    title.text += ", log scale";
    return { title, type: "log", range, dtick: most > 100 * least ? 1 : "D2", tickformat: ",~r" };
  }
  const start = fromZero ? Math.min(0, low) : low;
  const margin = 0.07 * (high - start || Math.abs(high) || 1);
  return { title, type: "linear", range: [fromZero && start === 0 ? 0 : start - margin, high + margin], tickformat: ",~r" };
}

/** A legend of long names takes a line for each, which the chart must grow by. */
function makeRoomForLegend(chart, names) {
  const across = Math.floor((chart.clientWidth - 60) / (6.5 * Math.max(0, ...names.map((name) => name.length)) + 50));
  chart.style.height = `${310 + (names.length > 1 ? 20 * Math.ceil(names.length / Math.max(1, across)) : 0)}px`;
}

/** The first few groups, one for each colour. When there are more, the largest are chosen. */
function toColour(groups, size) {
  return (groups.length > COLOURS.length ? groups.toSorted((a, b) => size(b) - size(a)) : groups).slice(0, COLOURS.length);
}
