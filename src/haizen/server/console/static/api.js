// Calls to the server. Paths are relative, so the console also works under a proxy's prefix.

export class Refusal extends Error {
  constructor(status, message) {
    super(message);
    this.status = status;
  }

  get isAboutTheKey() {
    return this.status === 401 || this.status === 403;
  }
}

/** A browser may forbid storage, and the page must still work. */
export function remembered(storage, name) {
  let value = null;
  try {
    value = JSON.parse(window[storage].getItem(`haizen ${name}`));
  } catch {}
  return {
    get: () => value,
    set(next) {
      value = next;
      try {
        window[storage].setItem(`haizen ${name}`, JSON.stringify(next));
      } catch {}
    },
  };
}

export const key = remembered("sessionStorage", "key");

export async function send(path, { headers, secret = key.get(), ...options } = {}) {
  const authorization = secret && { Authorization: `Bearer ${secret}` };
  try {
    return await fetch(path, { cache: "no-store", ...options, headers: { ...headers, ...authorization } });
  } catch (error) {
    throw error.name === "AbortError" ? error : new Refusal(0, "the server does not answer");
  }
}

export async function refusalIn(response) {
  const text = await response.text();
  let message = text.slice(0, 2000) || response.statusText;
  try {
    const body = JSON.parse(text);
    message = [body.error?.message, body.error, body.message, message].find((each) => typeof each === "string");
  } catch {}
  return new Refusal(response.status, message);
}

async function succeeded(path, options) {
  const response = await send(path, options);
  if (!response.ok) throw await refusalIn(response);
  return response;
}

const PATIENCE_MS = 30_000;
const read = (path, options) => succeeded(path, { signal: AbortSignal.timeout(PATIENCE_MS), ...options });

export const getText = async (path) => (await read(path)).text();
export const get = async (path, options) => (await read(path, options)).json();

/** It has no time limit, since a deploy may compile for minutes. */
export async function change(method, path, body = {}) {
  const headers = { "Content-Type": "application/json" };
  return (await succeeded(`api/v1/${path}`, { method, headers, body: JSON.stringify(body) })).json();
}

export const endpointPath = (name) => `endpoints/${encodeURIComponent(name)}`;

export const getModel = (endpoint, version) =>
  get(`console/model?${new URLSearchParams(version ? { endpoint, version } : { endpoint })}`);
