// Jobs on nodes over time. uPlot has the axes, the cursor and the zoom; a span is a bar in one of its node's lanes.
import { escape, get } from "./api.js";
import { axis, chart, colour } from "./chart.js";
import { choices, empty, h, href, patch, table } from "./dom.js";
import { badge, count, lasted, moment, outcome, seconds, tone } from "./format.js";
import { jobLink } from "./jobs.js";

const RANGES = [["Hour", 3600], ["6 hours", 21600], ["Day", 86400], ["Week", 604800]];
const MAX_SPANS = 2000;
const LISTED_SPANS = 100;
const [LANE_PX, AXIS_PX, MAX_PX, MIN_LABEL_PX] = [26, 50, 1600, 40];
const REFRESH_MS = 3000;
const AXIS_CHARS = 10;
const HINT = "Point at a job, or click to open it. Drag to zoom.";

const machine = (span) => span.host ?? span.node;
const axisLabel = (name) => (name.length > AXIS_CHARS ? `${name.slice(0, AXIS_CHARS - 1)}…` : name);

// Gives each span the first lane of its node that is free.
function arrange(spans) {
  const bars = spans.map((span) => ({ span, from: seconds(span.started_at), to: seconds(span.ended_at) })).sort((a, b) => a.from - b.from);
  const nodes = [];
  let lanes = 0;
  for (const id of new Set(bars.map((bar) => machine(bar.span)))) {
    const busyUntil = [];
    for (const bar of bars.filter((one) => machine(one.span) === id)) {
      const free = busyUntil.findIndex((time) => time <= bar.from);
      const lane = free < 0 ? busyUntil.length : free;
      [busyUntil[lane], bar.lane] = [bar.to, lanes + lane];
    }
    nodes.push({ id, lane: lanes });
    lanes += busyUntil.length;
  }
  return { bars, nodes, lanes };
}

function drawBars(plot, { bars, nodes }) {
  const { ctx, bbox } = plot;
  const px = uPlot.pxRatio;
  const y = (lane) => plot.valToPos(lane, "y", true);
  const [paper, fills] = [colour("card"), new Map()];
  ctx.save();
  ctx.beginPath();
  ctx.rect(bbox.left, bbox.top, bbox.width, bbox.height);
  ctx.clip();
  ctx.fillStyle = colour("line");
  for (const { lane } of nodes) ctx.fillRect(bbox.left, y(lane), bbox.width, px);
  Object.assign(ctx, { font: `${12 * px}px system-ui, sans-serif`, textAlign: "left", textBaseline: "middle" });
  for (const { span, from, to, lane } of bars) {
    const left = Math.max(bbox.left - 5 * px, plot.valToPos(from, "x", true));
    const width = Math.max(2 * px, plot.valToPos(to, "x", true) - left - px);
    const name = tone(outcome(span));
    if (!fills.has(name)) fills.set(name, colour(name));
    ctx.fillStyle = fills.get(name);
    ctx.beginPath();
    ctx.roundRect(left, y(lane + 0.14), width, y(0.76) - y(0), 3 * px);
    ctx.fill();
    if (width < MIN_LABEL_PX * px || y(1) - y(0) < 18 * px) continue;
    ctx.save();
    ctx.clip();
    ctx.fillStyle = paper;
    ctx.fillText(`${span.job_id} ${span.name ?? ""}`, left + 7 * px, y(lane + 0.54));
    ctx.restore();
  }
  ctx.restore();
}

function barAtCursor(plot, { bars }) {
  const { left, top } = plot.cursor;
  const lane = Math.floor(plot.posToVal(top, "y"));
  const near = (bar) => plot.valToPos(bar.from, "x") - 2 <= left && left <= plot.valToPos(bar.to, "x") + 2;
  return left < 0 ? undefined : bars.find((bar) => bar.lane === lane && near(bar));
}

const spansTable = (bars) =>
  table([
    ["Job", (span) => jobLink(span.job_id, `${span.job_id} ${span.name ?? ""}`), "grow"],
    ["Node", machine],
    ["Outcome", (span) => badge(outcome(span))],
    ["Started", (span) => moment(span.started_at), "wide soft"],
    ["Ran", (span) => lasted(span.started_at, span.ended_at), "number"],
  ], bars.slice(-LISTED_SPANS).reverse().map((bar) => bar.span));

export function timelinePage({ query, refreshNow }) {
  const rangeS = Number(query.range) || RANGES[0][1];
  const [pointed, nothing, list] = [h("p.foot.pointed", null, HINT), h("div.card", { hidden: true }), h("div")];
  const [cutNote, zoomOut] = [h("span.soft.end"), h("button", { hidden: true }, "Zoom out")];
  let layout = arrange([]);

  function describe(plot) {
    const span = barAtCursor(plot, layout)?.span;
    patch(pointed, span ? [badge(outcome(span)), ` ${span.job_id} ${span.name ?? ""} on ${machine(span)}, ${lasted(span.started_at, span.ended_at)}`] : HINT);
  }

  function listen(plot) {
    plot.over.addEventListener("click", () => {
      const bar = barAtCursor(plot, layout);
      if (bar) location.hash = href(`jobs/${escape(bar.span.job_id)}`);
    });
    zoomOut.addEventListener("click", () => {
      zoomOut.hidden = true;
      refreshNow();
    });
  }

  const plot = chart("Jobs on nodes over time; the table below lists them", {
    legend: { show: false },
    cursor: { bind: { dblclick: () => null }, y: false, points: { show: false } },
    padding: [4, 24, 0, 0],
    scales: { y: { dir: -1, range: () => [0, layout.lanes] } },
    series: [{}, { paths: () => null, points: { show: false } }],
    axes: [
      axis({ size: 44, space: 90 }),
      axis({ size: 70, grid: { show: false }, splits: () => layout.nodes.map(({ lane }) => lane + 0.5), values: () => layout.nodes.map(({ id }) => axisLabel(id)) }),
    ],
    hooks: { init: [listen], draw: [(self) => drawBars(self, layout)], setCursor: [describe], setSelect: [() => (zoomOut.hidden = false)] },
  });
  const key = h("div.bar", null, ["running", "succeeded", "failed", "interrupted", "stopped"].map(badge), cutNote, zoomOut);
  const found = h("div.stack", null, h("section.card", null, key, plot.element, pointed), h("details.card", null, h("summary", null, "The latest, as a table"), list));

  async function refresh() {
    const spans = await get("/timeline", { since_s: rangeS, limit: MAX_SPANS });
    [layout, found.hidden, nothing.hidden] = [arrange(spans), !spans.length, spans.length > 0];
    patch(nothing, empty("No job ran in this time", "Each job shows here as a bar on the node that ran it."));
    if (!spans.length) return;
    const start = Math.max(seconds() - rangeS, layout.bars[0].from - 1);
    plot.draw([[start, seconds()], [0, layout.lanes]], Math.min(MAX_PX, AXIS_PX + LANE_PX * layout.lanes), zoomOut.hidden);
    patch(cutNote, spans.length === MAX_SPANS && `Only the latest ${count(MAX_SPANS)} are shown`);
    patch(list, spansTable(layout.bars));
  }

  const ranges = choices("Range", RANGES.map(([label, range]) => [label, href("timeline", { range }), range === rangeS]));
  const heading = h("div.bar", null, h("h1", null, "Timeline"), h("div.end", null, ranges));
  return { title: "Timeline", everyMs: REFRESH_MS, content: [heading, nothing, found], refresh, close: plot.close };
}
