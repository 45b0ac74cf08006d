// All endpoints: their traffic together, and a row for each.

import { sparkline } from "../charts/timeline.js";
import { errorShare, meanLatency, rate, RECENT_SECONDS, vitals } from "../charts/vitals.js";
import { h, patch } from "../dom.js";
import { counted, duration, NOTHING, number, percent, task } from "../format.js";
import { endpoints, live } from "../live.js";
import { ALL } from "../metrics.js";
import { badge, column, command, empty, link, pageHead, remark, table } from "../parts.js";
import { deploysOf, stepOf } from "./deploys.js";

export function homeView() {
  const [charts, list, facts] = [vitals(ALL), h("section.card"), h("div.facts")];
  const deploy = live.state.has_management && h("a.button.primary", { href: "#/deploy" }, "Deploy a model");
  return {
    node: h("div.stack", pageHead("Endpoints", facts, deploy), charts.node, list),
    update() {
      const all = endpoints();
      charts.node.hidden = !all.length;
      charts.update();
      patch(
        facts,
        all.length > 0 && `${number(all.filter((each) => each.state === "ready").length)} of ${all.length} ready`,
      );
      patch(list, all.length ? table(all, columns(), (each) => each.name) : nothingYet());
    },
  };
}

function columns() {
  const recent = ({ name }) => live.history.recent(name, RECENT_SECONDS);
  const trend = (each) =>
    h(
      "span.trend",
      h("span", number(rate("requests")(recent(each)))),
      sparkline(live.history.of(each.name).map(rate("requests"))),
    );
  const measured = [
    column("Requests/s", trend, "amount"),
    column("Latency", (each) => duration(meanLatency(recent(each))), "amount"),
    column("Errors", (each) => percent(errorShare(recent(each))), "amount"),
  ];
  return [
    column("Endpoint", (each) => [h("a", { href: link(each.name) }, each.name), remark(task(each))], "lead"),
    column("State", (each) => [badge(each.state), deploysOf(each.name).map((deploy) => remark(stepOf(deploy)))]),
    column("Build", (each) => each.versions.find(({ version }) => version === each.version)?.build || NOTHING),
    column("Versions", split),
    ...(live.state.has_metrics ? measured : []),
  ];
}

function split({ versions }) {
  if (versions.length < 2) return versions.length ? `v${versions[0].number}` : NOTHING;
  if (versions.length > 3) return counted(versions.length, "version");
  return versions
    .map((each) => `v${each.number} ${each.is_shadow && !each.weight ? "shadow" : `${number(each.weight)}%`}`)
    .join(" · ");
}

const nothingYet = () =>
  empty(
    "Nothing is served yet",
    live.state.has_management && [
      h("p", "Deploy a model from this page, or from the server's machine:"),
      command("haizen deploy photos=hf:timm/resnet50.a1_in1k"),
    ],
  );
