// The deploys of an endpoint that are under way, and its last one if that failed.

import { h } from "../dom.js";
import { number } from "../format.js";
import { endpoint, managedEndpoint } from "../live.js";
import { problem } from "../parts.js";

const MB = 1e6;

/** Only a key that manages sees a deploy's source and its error. */
export const deploysOf = (name) => (managedEndpoint(name) ?? endpoint(name))?.deploys ?? [];

export function stepOf({ state, step, subject, done, total }) {
  if (state === "failed") return "a deploy failed";
  const amount = step === "downloading" && `${number(done / MB)}${total ? ` of ${number(total / MB)}` : ""} MB`;
  return [`${step} ${subject}`.trim(), amount].filter(Boolean).join(", ");
}

export function deployNotice(deploy) {
  const of = deploy.source ? ` of ${deploy.source}` : "";
  if (deploy.state === "failed") return problem(`the deploy${of} failed${deploy.error ? `: ${deploy.error}` : ""}`);
  return h("p.notice", { role: "status" }, `The deploy${of} is ${stepOf(deploy)}.`);
}
