// Read /metrics, and turn its ever-growing counts into rates. The history is this tab's alone.

import { remembered } from "./api.js";
import { sum } from "./format.js";

export const ALL = "*"; // In place of an endpoint's name.
export const LONGEST_SECONDS = 600;
const SAMPLE = /^haizen_(\w+)\{(.*)\} (\S+)$/gm;
const LABEL = /(\w+)="((?:[^"\\]|\\.)*)"/g;

const blank = () => ({
  ...{ requests: 0, failed: 0, refused: 0, seconds: 0, waiting: 0, batches: 0, waited: 0 },
  ...{ compared: 0, disagreed: 0, fallbacks: 0, drift: {} },
  ...{ buckets: {}, stages: {}, steps: {}, versionRequests: {}, versionErrors: {} },
});

/** Where each metric is added up: a field, and perhaps a member of it. */
const PLACES = {
  request_seconds_count: () => ["requests"],
  request_seconds_sum: () => ["seconds"],
  request_seconds_bucket: ({ le }) => ["buckets", le],
  requests_total: ({ status }) => (status >= 500 ? ["failed"] : status >= 400 ? ["refused"] : []),
  queue_requests: () => ["waiting"],
  queue_seconds_count: () => ["batches"],
  queue_seconds_sum: () => ["waited"],
  stage_seconds_total: ({ stage }) => ["stages", stage],
  step_seconds_total: ({ step }) => ["steps", step],
  build_comparisons_total: () => ["compared"],
  build_disagreements_total: () => ["disagreed"],
  build_fallbacks_total: () => ["fallbacks"],
  input_drift: () => ["drift", "inputs"],
  prediction_drift: () => ["drift", "predictions"],
  version_requests_total: ({ version }) => ["versionRequests", version],
  version_errors_total: ({ version }) => ["versionErrors", version],
};

function parse(text) {
  const counts = new Map([[ALL, blank()]]);
  for (const [, name, labelText, value] of text.matchAll(SAMPLE)) {
    const labels = Object.fromEntries([...labelText.matchAll(LABEL)].map(([, key, each]) => [key, unescaped(each)]));
    const [field, member] = PLACES[name]?.(labels) ?? [];
    if (!field || labels.endpoint.includes("/")) continue; // A pipeline's private step.
    if (!counts.has(labels.endpoint)) counts.set(labels.endpoint, blank());
    const own = counts.get(labels.endpoint);
    if (member === undefined) own[field] += Number(value);
    else own[field][member] = Number(value);
  }
  return counts;
}

const unescaped = (text) => text.replace(/\\(.)/g, (_, letter) => (letter === "n" ? "\n" : letter));

/** Field by field, however deep. What `b` lacks counts as 0. */
function combined(a, b, sign) {
  if (typeof (a ?? b) === "number") return (a ?? 0) + sign * (b ?? 0);
  const names = Object.keys({ ...a, ...(sign > 0 && b) });
  const own = (object, name) => (object && Object.hasOwn(object, name) ? object[name] : undefined);
  return Object.fromEntries(names.map((name) => [name, combined(own(a, name), own(b, name), sign)]));
}

export const total = (intervals) => intervals.reduce((a, b) => combined(a, b, 1), blank());

/** An estimate within a histogram's bucket, as Prometheus makes it. */
export function quantile({ buckets, requests }, share) {
  const bounds = Object.entries(buckets).map(([bound, count]) => [Number(bound.replace("Inf", "Infinity")), count]);
  let [low, below] = [0, 0];
  for (const [high, count] of requests ? bounds.sort((a, b) => a[0] - b[0]) : []) {
    if (count >= share * requests) {
      return high === Infinity ? low : low + ((high - low) * (share * requests - below)) / (count - below);
    }
    [low, below] = [high, count];
  }
  return NaN;
}

export class History {
  #stored = remembered("sessionStorage", "history");
  #intervals = new Map(this.#stored.get() ?? []);
  #last = null;

  constructor() {
    addEventListener("pagehide", () => this.#stored.set([...this.#intervals]));
  }

  add(text, time) {
    const started = /^process_start_time_seconds (\S+)/m.exec(text)?.[1];
    const [last, counts] = [this.#last, parse(text)];
    this.#last = { time, started, counts };
    if (!last || last.started !== started || time <= last.time) return;
    const intervals = new Map();
    for (const [name, now] of counts) {
      if (name === ALL) continue;
      const before = last.counts.get(name);
      const grown = before && before.requests <= now.requests ? combined(now, before, -1) : now;
      intervals.set(name, { ...grown, waiting: now.waiting, drift: {}, versionRequests: {}, versionErrors: {} });
    }
    intervals.set(ALL, total([...intervals.values()]));
    const timed = (name, interval) => [
      ...this.of(name).filter((each) => each.time > time - LONGEST_SECONDS),
      { ...interval, time, span: time - last.time },
    ];
    this.#intervals = new Map([...intervals].map(([name, interval]) => [name, timed(name, interval)]));
  }

  clear() {
    this.#intervals.clear();
    this.#last = null;
  }

  /** What happened between each two readings, oldest first. */
  of = (name) => this.#intervals.get(name) ?? [];

  /** It changes when the server restarts. */
  get started() {
    return this.#last?.started;
  }

  sinceTheStart = (name) => this.#last?.counts.get(name) ?? blank();

  /** The last `seconds` as one interval. */
  recent(name, seconds) {
    const intervals = this.of(name).filter((each) => each.time > (this.#last?.time ?? 0) - seconds);
    const span = sum(intervals.map((each) => each.span));
    return { ...total(intervals), span, waiting: intervals.at(-1)?.waiting ?? NaN };
  }
}
