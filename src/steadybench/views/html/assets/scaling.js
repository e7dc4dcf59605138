// A metric over each swept key. The points of a series are alike in every other key.

function scalingSeries(points, keys, index) {
  const others = keys.map((_, other) => other).filter((other) => other !== index);
  const varying = others.filter((other) => points.some((point) => point.keys[other] !== points[0].keys[other]));
  const name = (point) => varying.map((other) => `${keys[other].name}=${keys[other].values[point.keys[other]]}`).join(", ");
  const alike = Map.groupBy(points, (point) => others.map((other) => point.keys[other]).join());
  return [...alike.values()].map((members) => ({
    name: name(members[0]),
    members: members.sort((a, b) => a.keys[index] - b.keys[index]),
  }));
}

function keyAxis(key, places, width) {
  const title = axisTitle(key.name);
  if (!key.numbers) {
    const room = Math.max(12, Math.floor(width / places.length / 9));
    const ticktext = places.map((place) => literal(shortened(key.values[place], room)));
    return { title, tickvals: places.map((_, slot) => slot), ticktext, range: [-0.5, places.length - 0.5], showgrid: false };
  }
  const numbers = places.map((place) => key.numbers[place]);
  const doubles = numbers.length > 3 && numbers[0] > 0 && numbers.slice(1).every((number, i) => number >= 1.4 * numbers[i]);
  if (doubles) title.text += ", log scale";
  return { title, type: doubles ? "log" : "linear", ...(numbers.length <= 12 && { tickvals: numbers }) };
}

function drawScaling(chart, points, { keys, metrics }, index, name) {
  const [key, metric] = [keys[index], metrics[name]];
  const all = scalingSeries(points, keys, index);
  const series = toColour(all, ({ members }) => members.length);
  const drawn = series.flatMap(({ members }) => members);
  const places = [...new Set(drawn.map((point) => point.keys[index]))].sort((a, b) => a - b);
  chart.closest("figure").hidden = places.length < 2;
  if (places.length < 2) return;
  const values = drawn.map((point) => point.figures[name][0]);
  const scale = scaleFor(metric.unit, values);
  const traces = series.map(({ name: label, members }, slot) => {
    const figures = members.map((point) => point.figures[name]);
    const aside = ((slot - (series.length - 1) / 2) * 0.5) / Math.max(4, series.length); // so that no bar hides another
    return {
      name: literal(shortened(label, roomIn(chart))),
      // Nothing lies between two words, so only numbers are joined by a line.
      mode: key.numbers ? "lines+markers" : "markers",
      x: members.map(({ keys }) => (key.numbers ? key.numbers[keys[index]] : places.indexOf(keys[index]) + aside)),
      y: figures.map(([value]) => scale.of(value)),
      error_y: errorBars(figures, scale, COLOURS[slot]),
      marker: { color: COLOURS[slot], symbol: SHAPES[slot], size: members.length > 30 ? 5 : 9 },
      hovertext: members.map((point, i) => hover(`#${point.number} ${point.label}`, scale.text(figures[i][0]))),
      customdata: members.map((point) => point.number),
    };
  });
  const yaxis = figureAxis(drawn.map((point) => point.figures[name]), scale, metric.label);
  makeRoomForLegend(chart, traces.map((trace) => trace.name));
  const left = all.length > series.length ? `${series.length} of ${all.length} series. Filter the table to choose others.` : "";
  plot(chart, traces, { xaxis: keyAxis(key, places, chart.clientWidth), yaxis, showlegend: series.length > 1 }, left);
}

/** Each section's set-up returns the function, or the functions, that draw it. */
function setUpScaling(section) {
  const options = data.views.scaling.map((name) => [name, metricTitle(data.metrics[name])]);
  const [control, select] = menu("Metric", options, draw);
  section.querySelector(".controls").append(control);
  const charts = data.keys.map((key) => addFigure(section.querySelector(".charts"), `By ${key.name}`));

  function draw() {
    const measured = chosen.filter((point) => select.value in point.figures);
    charts.forEach((chart, index) => drawScaling(chart, measured, data, index, select.value));
    const bars = select.value.startsWith("quality.") ? "Bars are 95% intervals over the examples." : barsNote(measured);
    const better = `${data.metrics[select.value].higher ? "Higher" : "Lower"} is better. ${bars}`;
    section.lastElementChild.textContent = measured.length > 1 ? better : "The filters leave too few points to draw.";
  }
  return draw;
}
