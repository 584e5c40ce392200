// The pages for nodes and for events.
import { get } from "./api.js";
import { card, empty, h, meter, patch, table } from "./dom.js";
import { ago, badge, cost, count, counted, dollars, lasted } from "./format.js";
import { jobLink } from "./jobs.js";

const SHOWN_JOBS = 8;
const SHOWN_EVENTS = 200;

const use = (label, used, all, show = count) => all > 0 && [`${show(used)} / ${show(all)}`, meter(label, used, all)];

function work(node) {
  if (node.held_by) return `held by ${node.held_by}`;
  const more = node.jobs.length - SHOWN_JOBS;
  return [node.jobs.slice(0, SHOWN_JOBS).map((id) => [jobLink(id), " "]), more > 0 && `and ${more} more`];
}

export function nodesTable(nodes, { brief = false } = {}) {
  if (!nodes.length) return empty("No machines", "Tidemill starts one when a job needs it, and returns it when it is idle.");
  const place = (node) => (brief ? [node.id] : [node.id, `pool ${node.pool}`, node.zone, node.instance_id]).filter(Boolean).join(" · ");
  return table(
    [
      ["Node", (node) => [node.instance_type, h("small", null, place(node)), node.reason && h("small", null, node.reason)], "grow"],
      ["State", (node) => badge(node.state)],
      !brief && ["Jobs", work, "widest"],
      ["CPUs", (node) => use("CPUs in use", node.cpus_used, node.cpus), "wide use"],
      !brief && ["GiB", (node) => use("Memory in use", node.memory_bytes_used, node.memory_bytes, (size) => count(Math.round(size / 2 ** 30 * 10) / 10)), "wide use"],
      nodes.some((node) => node.gpus) && ["GPUs", (node) => use("GPUs in use", node.gpus_used, node.gpus), "wide use"],
      !brief && ["Age", (node) => lasted(node.launched_at), "widest number"],
      ["Per hour", (node) => [dollars(node.hourly_usd), node.hourly_usd > 0 && h("small", null, node.market)], "number"],
      !brief && ["So far", (node) => cost(node), "wide number"],
    ].filter(Boolean),
    nodes,
  );
}

export function nodesPage() {
  const content = h("div.stack");
  const poolColumns = [
    ["Pool", (pool) => [pool.name, pool.problem && h("small.bad", null, pool.problem)], "grow"],
    ["Provider", (pool) => pool.provider],
    ["Nodes", (pool) => use("Nodes in the pool", pool.nodes, pool.max_nodes), "use"],
  ];

  async function refresh(status) {
    const nodes = await get("/nodes");
    const total = h("span.soft", null, `${counted(nodes.length, "node")}, ${dollars(status.hourly_usd)} an hour`);
    patch(content, card("Machines", total, nodesTable(nodes)), card("Pools", null, table(poolColumns, status.pools)));
  }

  return { title: "Nodes", content: [h("h1", null, "Nodes"), content], refresh };
}

export function eventsTable(events, { brief = false } = {}) {
  if (!events.length) return empty("Nothing has happened yet", "Launches, spot reclaims and refusals show here.");
  const what = (event) => h("div", { class: brief && "clip" }, event.subject && h("span.soft", null, `${event.subject}: `), event.text);
  const newestFirst = events.toSorted((a, b) => Date.parse(b.at) - Date.parse(a.at));
  return table([["When", (event) => ago(event.at)], ["Kind", (event) => badge(event.kind), brief ? null : "wide"], ["What", what, "grow"]], newestFirst);
}

export function eventsPage() {
  const content = h("section.card");
  const refresh = async () => patch(content, eventsTable(await get("/events", { limit: SHOWN_EVENTS })));
  return { title: "Events", content: [h("h1", null, "Events"), content], refresh };
}
