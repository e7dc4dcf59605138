// Unpacks the data, and sets up each section that the page has.

async function unpack(text) {
  const bytes = Uint8Array.from(atob(text), (character) => character.charCodeAt(0));
  const stream = new Blob([bytes]).stream().pipeThrough(new DecompressionStream("deflate"));
  return (await new Response(stream).text()).trimEnd().split("\n");
}

// One line for each point, parsed only when it is shown, and a last one for all that they share.
const lines = await unpack(document.getElementById("data").textContent);
const data = JSON.parse(lines.pop());
let chosen = data.points; // those that the table's filters leave, which every chart draws

data.gates.forEach((rows, index) => rows.length && drawGate(document.querySelector(`#verdict-${index + 1} .gate`), rows));
const drawers = Object.entries({ scaling: setUpScaling, fronts: setUpFronts, efficiency: setUpEfficiency })
  .filter(([id]) => document.getElementById(id))
  .flatMap(([id, setUp]) => setUp(document.getElementById(id)));
const drawCharts = () => drawers.forEach((draw) => draw());
if (document.getElementById("table")) setUpTable(drawCharts);
drawCharts();
if (data.points.length) setUpPoint(document.getElementById("point"), data, (number) => JSON.parse(lines[data.lines[number - 1]]));

matchMedia("print").addEventListener("change", () => document.querySelectorAll(".chart").forEach(fit));
document.body.dataset.ready = "";
