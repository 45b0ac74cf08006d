// One endpoint: its heading, and the tab that the address names.

import { h, patch } from "../dom.js";
import { task } from "../format.js";
import { locked } from "../key.js";
import { endpoint, live } from "../live.js";
import { badge, link, pageHead } from "../parts.js";
import { playgroundView } from "../playground/playground.js";
import { deployNotice, deploysOf } from "./deploys.js";
import { logsView } from "./logs.js";
import { overviewView } from "./overview.js";
import { reportView } from "./report.js";
import { trafficView } from "./traffic.js";

const TABS = [
  { path: "", title: "Overview", build: overviewView },
  { path: "playground", title: "Playground", build: playgroundView },
  { path: "report", title: "Report", build: reportView },
  { path: "traffic", title: "Traffic", build: trafficView, manages: true },
  { path: "logs", title: "Logs", build: logsView, manages: true },
];

export function endpointView(name, path) {
  const tabs = TABS.filter((each) => !each.manages || live.state.has_management);
  const tab = tabs.find((each) => each.path === path) ?? tabs[0];
  const inner = tab.manages && !live.managed ? locked("This needs a key that manages", true) : tab.build(name);
  const [facts, deploys] = [h("div.facts"), h("div.stack")];
  const item = (each) => h("a", { href: link(name, each.path), "aria-current": each === tab && "page" }, each.title);
  const nav = h("nav.tabs", { "aria-label": name }, tabs.map(item));
  return {
    node: h("div.stack", pageHead(name, facts), deploys, nav, inner.node),
    update() {
      patch(facts, badge(endpoint(name).state), task(endpoint(name)));
      deploys.hidden = !deploysOf(name).length;
      const early = endpoint(name).answers_early && h("p.notice", "It answers in float32 meanwhile.");
      patch(deploys, deploysOf(name).map(deployNotice), early);
      inner.update?.();
    },
    close: inner.close,
  };
}
