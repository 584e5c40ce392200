// The pages for nodes and for events.
import { escape, get, post } from "./api.js";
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

function gpus(node) {
  return [use("GPUs in use", node.gpus_used, node.gpus), node.gpus_busy > 0 && h("small", null, `${node.gpus_busy} used by others`)];
}

function drainButton(node) {
  const [action, label] = node.drained_by ? ["resume", "Resume"] : ["drain", "Drain"];
  const name = node.host ?? node.id;
  const warning = action === "drain" && !node.host && `Drain ${name}? It will be given up once it is empty.`;
  return h("button", { "data-route": `/nodes/${escape(name)}/${action}`, "data-warning": warning, "aria-label": `${label} ${name}` }, label);
}

export function nodesTable(nodes, { brief = false, mayDrain = false } = {}) {
  if (!nodes.length) return empty("No machines", "Tidemill starts one when a job needs it, and returns it when it is idle.");
  const details = (node) => (brief ? [] : [`pool ${node.pool}`, node.zone, !node.host && node.instance_id]);
  const place = (node) => [node.id !== node.host && node.id, ...details(node)].filter(Boolean).join(" · ");
  const reason = (node) => node.reason && h(node.state === "unavailable" ? "small.bad" : "small", null, node.reason);
  return table(
    [
      ["Node", (node) => [node.host ?? node.instance_type, h("small", null, place(node)), reason(node)], "grow"],
      ["State", (node) => [badge(node.state), mayDrain && h("div.action", null, drainButton(node))]],
      !brief && ["Jobs", work, "widest"],
      ["CPUs", (node) => use("CPUs in use", node.cpus_used, node.cpus), "wide use"],
      !brief && ["GiB", (node) => use("Memory in use", node.memory_bytes_used, node.memory_bytes, (size) => count(Math.round(size / 2 ** 30 * 10) / 10)), "wide use"],
      nodes.some((node) => node.gpus) && ["GPUs", gpus, "wide use"],
      !brief && ["Age", (node) => lasted(node.launched_at), "widest number"],
      ["Per hour", (node) => [dollars(node.hourly_usd), node.hourly_usd > 0 && h("small", null, node.market)], "number"],
      !brief && ["So far", (node) => cost(node), "wide number"],
    ].filter(Boolean),
    nodes,
  );
}

export function nodesPage({ refreshNow }) {
  const [content, problem] = [h("div.stack"), h("div.bad", { role: "alert", hidden: true })];
  const poolColumns = [
    ["Pool", (pool) => [pool.name, pool.problem && h("small.bad", null, pool.problem)], "grow"],
    ["Provider", (pool) => pool.provider],
    ["Nodes", (pool) => use("Nodes in the pool", pool.nodes, pool.max_nodes), "use"],
  ];

  content.addEventListener("click", async ({ target }) => {
    const { route, warning } = target.dataset;
    if (!route || (warning && !confirm(warning))) return;
    const failure = await post(route).then(() => "", (error) => error.message);
    patch(problem, failure);
    problem.hidden = !failure;
    refreshNow();
  });

  async function refresh(status, me) {
    const nodes = await get("/nodes");
    const machines = nodesTable(nodes, { mayDrain: me.role === "admin" });
    const total = h("span.soft", null, `${counted(nodes.length, "machine")}, ${dollars(status.hourly_usd)} an hour`);
    patch(content, card("Machines", total, machines), card("Pools", null, table(poolColumns, status.pools)));
  }

  return { title: "Nodes", content: [h("h1", null, "Nodes"), problem, content], refresh };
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
