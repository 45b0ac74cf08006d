// Choose the view that the address names, and keep it up to date.
//
// A view is a function that returns { node, update, close }. Only `node` is required. `update` is called at once
// and after each reading of `live`. A view is built again only when the address or what the key allows changes.

import { fill, h, onChange } from "./dom.js";
import { locked } from "./key.js";
import { endpoint, follow, live } from "./live.js";
import { empty, pageHead } from "./parts.js";
import { drawShell } from "./shell.js";
import { deployView } from "./views/deploy.js";
import { devicesView } from "./views/devices.js";
import { endpointView } from "./views/endpoint.js";
import { homeView } from "./views/home.js";
import { jobsView } from "./views/jobs.js";

const MANAGING = new Map([
  ["deploy", ["Deploy", deployView]],
  ["jobs", ["Jobs", jobsView]],
  ["devices", ["Devices", devicesView]],
]);

let view = null;

function route() {
  try {
    const [place = "", name = "", tab = ""] = location.hash.slice(2).split("/").map(decodeURIComponent);
    return { place, name, tab };
  } catch {
    return { place: "?", name: "", tab: "" };
  }
}

const titled = (title, inner) => ({ ...inner, node: h("div.stack", pageHead(title), inner.node) });

function viewAt({ place, name, tab }) {
  if (!live.state) {
    return titled("haizen", live.refusal.isAboutTheKey ? locked("This server needs a key", false) : {});
  }
  if (!place) return homeView();
  if (place === "endpoints" && endpoint(name)) return endpointView(name, tab);
  if (MANAGING.has(place) && live.state.has_management) {
    const [title, build] = MANAGING.get(place);
    return titled(title, live.managed ? build(name) : locked("This needs a key that manages", true));
  }
  const title = place === "endpoints" ? `There is no endpoint named ${name}` : "There is no such page";
  return titled("Not found", { node: empty(title, h("a", { href: "#/" }, "See the endpoints")) });
}

const show = onChange((where) => {
  const place = document.getElementById("view");
  const isFirst = !view;
  const wasOnATab = document.activeElement.matches(".tabs a");
  view?.close?.();
  view = viewAt(where);
  fill(place, view.node);
  document.title = [...new Set([where.tab, place.querySelector("h1").textContent, "haizen"])]
    .filter(Boolean)
    .join(" · ");
  if (isFirst) return;
  scrollTo(0, 0);
  ((wasOnATab && place.querySelector(".tabs [aria-current]")) || place.querySelector("h1")).focus();
});

function draw() {
  if (!live.state && !live.refusal) return;
  const where = route();
  const exists = where.place === "endpoints" && Boolean(endpoint(where.name));
  drawShell(where);
  show(where, exists, Boolean(live.managed), live.state?.has_metrics ?? live.refusal.isAboutTheKey, !live.state);
  view.update?.();
}

addEventListener("hashchange", draw);
// A file that misses its place must not make the browser leave the page.
for (const name of ["dragover", "drop"]) {
  addEventListener(name, (event) => event.dataTransfer.types.includes("Files") && event.preventDefault());
}
follow(draw);
