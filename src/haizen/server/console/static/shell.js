// What surrounds every view: the places, the key, the theme, and word of a lost server.

import { key, remembered } from "./api.js";
import { h, patch } from "./dom.js";
import { sentence } from "./format.js";
import { askForKey } from "./key.js";
import { endpoints, live } from "./live.js";
import { button, link, toneOf } from "./parts.js";

const THEMES = ["auto", "light", "dark"];
const theme = remembered("localStorage", "theme");
const byId = (id) => document.getElementById(id);

document.documentElement.dataset.theme = theme.get() ?? "auto";
byId("skip").onclick = () => byId("main").focus();

function nextTheme() {
  theme.set(THEMES[(THEMES.indexOf(theme.get() ?? "auto") + 1) % THEMES.length]);
  document.documentElement.dataset.theme = theme.get();
  drawTools();
}

function drawTools() {
  const standing = live.managed ? "Key: manages" : key.get() && live.state?.needs_key !== false ? "Key: predicts" : "";
  patch(
    byId("tools"),
    button((live.state && standing) || "Use a key", askForKey, { id: "key" }),
    button(`Theme: ${theme.get() ?? "auto"}`, nextTheme, { id: "theme" }),
    live.state &&
      h("small", `haizen ${live.state.haizen}`, !live.state.needs_key && [" · ", h("a", { href: "docs" }, "API")]),
  );
}

export function drawShell({ place, name }) {
  const item = (href, isHere, ...title) => h("a", { href, "aria-current": isHere && "page" }, title);
  const listed = (each) => {
    const dot = h("span.dot", { class: toneOf(each.state), role: "img", "aria-label": each.state });
    return item(link(each.name), place === "endpoints" && each.name === name, dot, h("span.name", each.name));
  };
  const managing = ["Deploy", ...(live.state?.has_jobs === false ? [] : ["Jobs", "Devices"])].map((title) =>
    item(`#/${title.toLowerCase()}`, place === title.toLowerCase(), title),
  );
  patch(
    byId("places"),
    item("#/", !place, "Endpoints"),
    h("div.listed", endpoints().map(listed)),
    live.state?.has_management !== false && managing,
  );
  drawTools();
  const isStale = live.refusal && !live.refusal.isAboutTheKey;
  patch(byId("trouble"), isStale && h("p.notice.bad", `${sentence(live.refusal.message)} The console keeps trying.`));
}
