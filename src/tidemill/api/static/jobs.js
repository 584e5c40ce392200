import { escape, get, url } from "./api.js";
import { choices, empty, h, href, meter, patch, table } from "./dom.js";
import { ago, badge, commandLine, cost, count, lasted, needs, sum } from "./format.js";

const PAGE_JOBS = 50;
const STATES = ["running", "queued", "failed", "succeeded", "cancelled"];
const TYPING_PAUSE_MS = 250;
const MAX_LABEL_CHARS = 200;

export const jobLink = (id, text = id) => h("a", { href: href(`jobs/${escape(id)}`) }, h("bdi", null, text));
export const noJobsYet = () => empty("No jobs yet", "Start one from a terminal, and it shows here at once.", "tidemill run -- python train.py");

export function progress({ members }) {
  const total = sum(Object.values(members));
  const parts = STATES.filter((state) => members[state]).map((state) => `${count(members[state])} ${state}`);
  const ended = total - (members.queued ?? 0) - (members.running ?? 0);
  return [meter("Members that have ended", ended, total), h("small", null, `Array of ${count(total)}: ${parts.join(", ")}`)];
}

// The members of an array share a name, but their commands may differ.
const label = (job) => (!job.array_id && job.name) || commandLine(job.command).slice(0, MAX_LABEL_CHARS) || job.id;

const summary = (job) => [
  h("div.clip", null, jobLink(job.id, label(job))),
  job.members ? progress(job) : job.reason && h("small.clip", null, job.reason),
];

export function jobsTable(jobs, { brief = false } = {}) {
  return table(
    [
      ["ID", (job) => job.id, "soft"],
      ["State", (job) => badge(job.state)],
      ["Job", summary, "grow"],
      ["User", (job) => job.user, "wide"],
      !brief && ["Needs", needs, "widest soft"],
      !brief && ["Submitted", (job) => ago(job.submitted_at), "wide"],
      ["Ran", (job) => lasted(job.state !== "queued" && job.started_at, job.ended_at), "wide number"],
      ["Cost", (job) => (job.cost_usd > 0 || job.cost_is_estimate) && cost(job), "wide number"],
    ].filter(Boolean),
    jobs,
  );
}

function searchForm(query, changed) {
  const field = (name, label) => h("input", { type: "search", name, value: query[name], placeholder: label, "aria-label": label, maxlength: 256 });
  const form = h("form.bar.end", { role: "search" }, field("name", "Name contains"), field("user", "User"));
  let timer;
  form.addEventListener("submit", (event) => event.preventDefault());
  form.addEventListener("input", () => {
    clearTimeout(timer);
    timer = setTimeout(() => form.isConnected && changed(Object.fromEntries(new FormData(form))), TYPING_PAUSE_MS);
  });
  return form;
}

export function jobsPage({ query, refreshNow }) {
  const [heading, states, list] = [h("div.bar"), h("div"), h("div")];
  const form = searchForm(query, (values) => {
    query = { ...query, ...values, cursor: "" };
    history.replaceState(null, "", href("jobs", query));
    refreshNow();
  });

  async function refresh(status) {
    const asked = query;
    const filters = { state: query.state, name: query.name, user: query.user, array_id: query.array };
    const page = await get("/jobs", { ...filters, cursor: query.cursor, limit: PAGE_JOBS, fold: !query.array, newest_first: !query.array });
    if (asked !== query) return;
    const to = (changes) => href("jobs", { ...query, cursor: "", ...changes });
    const isNarrowed = query.name || query.user || query.array;
    const caption = (state) => `${state[0].toUpperCase()}${state.slice(1)}${isNarrowed ? "" : ` ${count(status.jobs[state] ?? 0)}`}`;
    patch(heading, h("h1", null, query.array ? ["Members of ", jobLink(query.array)] : "Jobs"), h("a.button.end", { href: url("/jobs.csv", filters) }, "Export CSV"));
    patch(states, choices("State", [["All", to({ state: "" }), !query.state], ...STATES.map((state) => [caption(state), to({ state }), query.state === state])]));
    const nothing = isNarrowed || query.state || query.cursor ? empty("No job matches", h("a", { href: href("jobs") }, "Show all jobs")) : noJobsYet();
    const pager = [query.cursor && h("a.button", { href: to({}) }, "First page"), page.next && h("a.button.end", { href: to({ cursor: page.next }) }, "Next page")];
    patch(list, page.jobs.length ? jobsTable(page.jobs) : nothing, (query.cursor || page.next) && h("div.bar.foot", null, pager));
  }

  return { title: "Jobs", content: [heading, h("section.card", null, h("div.bar", null, states, form), list)], refresh };
}
