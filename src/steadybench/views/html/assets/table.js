// The table of points, with its sorting and its filters.

const FIRST_ROWS = 50;
const LIMITS = { latency: ["ms", 1e-3], "memory.peak": ["MiB", 2 ** 20], "memory.device_peak": ["MiB", 2 ** 20] };

/** `rank` gives what a column sorts by, the best first; undefined always comes last. */
function tableColumns({ keys, columns, metrics, points }) {
  const link = (point) => element("a", { href: `#point-${point.number}` }, `#${point.number}`);
  const warnings = (point) => point.warnings.join(", ");
  return [
    { title: "Point", cell: link, rank: (point) => point.number },
    ...keys.map((key, index) => ({
      title: key.name,
      hint: key.key,
      cell: (point) => key.values[point.keys[index]],
      rank: (point) => point.keys[index],
    })),
    points.some((point) => point.status !== "ok") && {
      title: "Status",
      cell: (point) => point.status,
      rank: (point) => (point.status === "ok" ? "" : point.status),
    },
    ...columns.map((name, index) => ({
      title: metricTitle(metrics[name]),
      hint: name,
      side: "r",
      cell: (point) => point.cells[index],
      rank: (point) => point.figures[name] && point.figures[name][0] * (metrics[name].higher ? -1 : 1),
      falls: metrics[name].higher,
    })),
    points.some(warnings) && { title: "Warnings", side: "l quiet", cell: warnings, rank: warnings },
  ].filter(Boolean);
}

/** Adds the filters to the form. Returns a test for each. */
function addFilters(form, { keys, metrics, points }, columns) {
  const tests = [];
  const choice = (label, values, placeOf) => {
    const [control, select] = menu(label, [["", "all"], ...values.map((text, place) => [place, text])]);
    form.append(control);
    tests.push((point) => select.value === "" || placeOf(point) === Number(select.value));
  };
  keys.forEach((key, index) => choice(key.name, key.values, (point) => point.keys[index]));
  const statuses = [...new Set(points.map((point) => point.status))];
  if (statuses.length > 1) choice("Status", statuses, (point) => statuses.indexOf(point.status));
  for (const [name, [unit, size]] of Object.entries(LIMITS).filter(([name]) => name in metrics)) {
    const input = element("input", { type: "number", min: 0, step: "any", name, placeholder: unit });
    form.append(element("label", {}, `${metrics[name].label} at most`, input));
    tests.push((point) => input.value === "" || point.figures[name]?.[0] <= input.value * size);
  }
  const texts = points.map((point) =>
    [`#${point.number}`, point.label, point.status, ...columns.slice(1).map((column) => column.cell(point))].join(" ").toLowerCase(),
  );
  const words = () => form.elements.search.value.toLowerCase().split(/\s+/);
  return [...tests, (point) => words().every((word) => texts[point.number - 1].includes(word))];
}

function sorted(points, { column, reversed }) {
  return [...points].sort((first, second) => {
    const [a, b] = [column.rank(first), column.rank(second)];
    if (a === undefined || b === undefined) return (a === undefined) - (b === undefined);
    return (a < b ? -1 : a > b ? 1 : 0) * (reversed ? -1 : 1);
  });
}

/** `onFilter` is called once the filters have changed `chosen`. */
function setUpTable(onFilter) {
  const [table, form, showAll] = ["table", "filters", "all-rows"].map((id) => document.getElementById(id));
  const columns = tableColumns(data);
  const tests = addFilters(form, data, columns);
  let order = { column: columns[0], reversed: false };
  let most = FIRST_ROWS;

  function fill() {
    const cells = (point) => columns.map((column) => element("td", { className: column.side ?? "l" }, column.cell(point)));
    const rows = sorted(chosen, order).slice(0, most);
    table.tBodies[0].replaceChildren(
      ...rows.map((point) => element("tr", { className: point.status === "ok" ? "" : "bad" }, ...cells(point))),
    );
    for (const column of columns) {
      const direction = order.reversed === Boolean(column.falls) ? "ascending" : "descending";
      column.heading.ariaSort = column === order.column ? direction : "none";
    }
    showAll.hidden = rows.length === chosen.length;
    const [shown, passed, all] = [rows, chosen, data.points].map((list) => list.length.toLocaleString("en"));
    const count = passed === all ? `${all} points` : `${passed} of ${all} points pass the filters`;
    document.getElementById("count").textContent = showAll.hidden ? `${count}.` : `${count}; the first ${shown} are shown.`;
  }

  for (const column of columns) {
    const onclick = () => {
      order = { column, reversed: order.column === column && !order.reversed };
      fill();
    };
    const button = element("button", { type: "button", title: column.hint ?? "", onclick }, column.title);
    column.heading = element("th", { scope: "col", className: column.side ?? "l" }, button);
    table.tHead.rows[0].append(column.heading);
  }
  showAll.onclick = () => {
    most = Infinity;
    fill();
  };
  addEventListener("beforeprint", showAll.onclick);
  let pause;
  form.onsubmit = (event) => event.preventDefault();
  form.oninput = () => {
    chosen = data.points.filter((point) => tests.every((test) => test(point)));
    fill();
    clearTimeout(pause);
    pause = setTimeout(onFilter, 200); // charts take longer than a keystroke
  };
  fill();
}
