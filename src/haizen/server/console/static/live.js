// What the page knows of the server, read again every two seconds.

import { change, get, getText, key } from "./api.js";
import { History } from "./metrics.js";

const EVERY_MS = 2000;

export const live = {
  state: null, // Of /console/state. It is null while the server wants a key that we lack.
  managed: null, // The endpoints of /api/v1, if the key manages.
  history: new History(),
  refusal: null, // Why the last reading failed.
};

let listener;
let timer;
let latest = 0;
let keyThatOnlyPredicts = null;

async function readManaged(state) {
  const secret = key.get();
  const mayManage = state.manages_without_a_key || (secret && secret !== keyThatOnlyPredicts);
  if (!mayManage || !state.has_management) return null;
  try {
    return (await get("api/v1/endpoints")).endpoints;
  } catch (refusal) {
    if (!refusal.isAboutTheKey) throw refusal;
    keyThatOnlyPredicts = secret;
    return null;
  }
}

/** Reads now, as after a change. Of readings that overlap, only the one that began last counts. */
export async function refresh() {
  const turn = ++latest;
  clearTimeout(timer);
  try {
    const state = await get("console/state");
    const timed = async () => [await getText("metrics"), Date.now() / 1000];
    const [metrics, managed] = await Promise.all([state.has_metrics && timed(), readManaged(state)]);
    if (turn !== latest) return;
    Object.assign(live, { state, managed, refusal: null });
    if (metrics) live.history.add(...metrics);
    else live.history.clear();
  } catch (refusal) {
    if (turn !== latest) return;
    live.refusal = refusal;
    if (refusal.isAboutTheKey) {
      Object.assign(live, { state: null, managed: null });
      live.history.clear();
    }
  }
  timer = setTimeout(refresh, EVERY_MS);
  listener();
}

/** Makes a change, and returns once the page shows it. */
export async function changed(method, path, body) {
  const reply = await change(method, path, body);
  await refresh();
  return reply;
}

export function follow(onReading) {
  listener = onReading;
  return refresh();
}

export const managedEndpoint = (name) => live.managed?.find((each) => each.name === name);

/** With those that run nothing, which only a key that manages can see. */
export function endpoints() {
  const running = live.state?.endpoints ?? [];
  const empty = (live.managed ?? []).filter(({ name }) => !running.some((each) => each.name === name));
  return [...running, ...empty.map(({ name, state }) => ({ name, state, versions: [] }))];
}

export const endpoint = (name) => endpoints().find((each) => each.name === name);

/** Wraps a view's own reading, so that a slow one is not asked for again meanwhile. */
export function oneAtATime(work) {
  let running = null;
  return () => (running ??= work().finally(() => (running = null)));
}
