import { h } from "./dom.js";

export const count = (number) => number.toLocaleString("en-US", { maximumFractionDigits: 2 });
export const counted = (number, noun) => `${count(number)} ${noun}${number === 1 ? "" : "s"}`;
export const sum = (numbers) => numbers.reduce((total, number) => total + number, 0);
export const seconds = (iso) => (iso ? Date.parse(iso) : Date.now()) / 1000;

export function dollars(amount) {
  const digits = amount >= 0.00005 && amount < 0.1 ? 4 : 2;
  return `$${amount.toLocaleString("en-US", { minimumFractionDigits: digits, maximumFractionDigits: digits })}`;
}

export const cost = ({ cost_usd, cost_is_estimate }) => dollars(cost_usd) + (cost_is_estimate ? " (estimate)" : "");

export const span = ({ least_usd, most_usd }) => `${dollars(least_usd)} to ${dollars(most_usd)}`;

export function bytes(size) {
  const power = Math.min(4, Math.floor(Math.log2(size || 1) / 10));
  return `${Number((size / 1024 ** power).toFixed(1))} ${["B", "KiB", "MiB", "GiB", "TiB"][power]}`;
}

export function duration(length) {
  const s = Math.max(0, Math.round(length));
  if (s < 60) return `${s}s`;
  if (s < 3600) return `${Math.floor(s / 60)}m ${s % 60}s`;
  if (s < 86400) return `${Math.floor(s / 3600)}h ${Math.floor((s % 3600) / 60)}m`;
  return `${Math.floor(s / 86400)}d ${Math.floor((s % 86400) / 3600)}h`;
}

export const lasted = (from, to) => (from ? duration(seconds(to) - seconds(from)) : "");
const MOMENT = new Intl.DateTimeFormat([], { month: "short", day: "numeric", hour: "2-digit", minute: "2-digit", second: "2-digit", hourCycle: "h23" });
export const moment = (iso) => iso && MOMENT.format(new Date(iso));
export const ago = (iso) => h("time.soft", { datetime: iso, title: moment(iso) }, `${lasted(iso).split(" ")[0]} ago`);

export function commandLine(words) {
  if (words.length === 1) return words[0];
  return words.map((word) => (/^[\w@%+=:,./{}-]+$/.test(word) ? word : `'${word.replaceAll("'", "'\\''")}'`)).join(" ");
}

export function needs(job) {
  const each = [counted(job.cpus, "cpu"), bytes(job.memory_bytes), job.gpus > 0 && counted(job.gpus, "GPU")];
  return (job.ranks > 1 ? `${job.ranks} × ` : "") + each.filter(Boolean).join(", ");
}

// Other words take the colour of the job state that they resemble.
const TONES = {
  queued: ["requested", "launching", "booting", "connecting", "preparing", "starting", "resuming", "reclaim", "budget", "orphan", "interrupted"],
  running: ["launch"],
  succeeded: ["ready"],
  failed: ["lost", "silent", "unavailable", "refusal", "timed-out", "out-of-memory", "out-of-disk", "setup-failed", "error", "unfunded"],
};
export const tone = (word) => Object.keys(TONES).find((key) => key === word || TONES[key].includes(word)) ?? "cancelled";
export const badge = (word) => h("span", { class: `state ${tone(word)}` }, word);

// Of one attempt.
export function outcome(attempt) {
  if (attempt.outcome === "exited") return attempt.exit_code === 0 ? "succeeded" : "failed";
  return attempt.outcome ?? "running";
}
