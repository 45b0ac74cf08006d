// An endpoint's versions, and the changes to them: a split, a shadow, a rollback, a removal.

import { endpointPath } from "../api.js";
import { h, onChange, patch, refill } from "../dom.js";
import { moment, number, sentence } from "../format.js";
import { changed, managedEndpoint } from "../live.js";
import { badge, button, card, column, confirmed, remark, table, toast } from "../parts.js";
import { shadowCard } from "./shadow.js";
import { splitCard } from "./split.js";

export function trafficView(name) {
  const [state, split] = [h("div.stack"), h("div")];
  const drawSplit = onChange((traffic) => refill(split, traffic.versions.length > 1 && splitCard(name, traffic)));
  const ending = h(
    "div.actions.end",
    button("Undeploy this endpoint", () => undeploy(name), { class: "danger" }),
  );
  return {
    node: h("div.stack", state, split, ending),
    update() {
      const endpoint = managedEndpoint(name);
      if (!endpoint) return;
      const { note, canary, shadow, sticky, versions } = endpoint;
      patch(
        state,
        h("div.stack", note && h("p.notice.busy", sentence(note)), canary && h("p.notice", aboutTheCanary(canary))),
        versionsCard(endpoint),
        shadow && shadowCard(name, shadow),
      );
      drawSplit({
        sticky,
        shadow: shadow && { version: shadow.version, percent: shadow.percent },
        versions: versions.map(({ version, weight, state }) => ({
          version,
          weight: state === "stopped" || (!weight && version === shadow?.version) ? null : weight,
        })),
      });
    },
  };
}

function aboutTheCanary({ version, errors, disagreement, judge_after }) {
  const limits = [errors !== null && `${errors}% fail`, disagreement !== null && `${disagreement}% disagree`];
  const when = limits.filter(Boolean).join(" or ");
  return `v${version} is a canary. After ${judge_after} requests, it stops by itself if more than ${when}.`;
}

function versionsCard({ name, versions }) {
  const actions = ({ version, weight }) =>
    !weight &&
    h(
      "div.actions",
      button("Switch to", () => rollBack(name, version), { "aria-label": `Switch to v${version}` }),
      button("Remove", () => remove(name, version), { "aria-label": `Remove v${version}`, class: "danger" }),
    );
  const columns = [
    column("Version", (each) => [`v${each.version}`, remark(each.alias)], "lead"),
    column("State", (each) => badge(each.state)),
    column("Traffic", (each) => `${number(each.weight)}%`, "amount"),
    column("Source", (each) => [h("code", each.source), remark(each.build), remark(each.error, "bad")], "long"),
    column("Deployed", (each) => moment(each.created), "amount"),
    column("", actions, "buttons"),
  ];
  const aside = [
    versions.length > 1 && button("Roll back", () => rollBack(name)),
    button("Deploy a version", () => (location.hash = `#/deploy/${encodeURIComponent(name)}`)),
  ];
  return card(
    "Versions",
    aside,
    table(versions.toReversed(), columns, (each) => each.version),
  );
}

function rollBack(name, to) {
  async function work() {
    const { versions } = await changed("POST", `${endpointPath(name)}/rollback`, { to });
    toast(`v${versions.find((each) => each.weight).version} has all the traffic.`);
  }
  if (to)
    confirmed(
      `Switch ${name} to v${to}?`,
      "It gets all the traffic once it is warm, and the others stop.",
      "Switch",
      work,
      "primary",
    );
  else
    confirmed(
      `Roll ${name} back?`,
      "This ends a split or a trial. With neither, the version that had all the traffic before gets it again.",
      "Roll back",
      work,
    );
}

const remove = (name, version) =>
  confirmed(`Remove v${version} of ${name}?`, "Its copy is deleted, so no rollback can go to it.", "Remove", () =>
    changed("DELETE", `${endpointPath(name)}/versions/${version}`),
  );

const undeploy = (name) =>
  confirmed(`Undeploy ${name}?`, "All its versions are deleted, and its clients get a 404.", "Undeploy", async () => {
    await changed("DELETE", endpointPath(name));
    location.hash = "#/";
    toast(`${name} is undeployed.`);
  });
