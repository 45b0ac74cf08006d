// What an endpoint's workers printed, and its changes, as they come.

import { endpointPath, get } from "../api.js";
import { fill, h } from "../dom.js";
import { clock } from "../format.js";
import { live, oneAtATime } from "../live.js";
import { card, input } from "../parts.js";

const MOST_LINES = 2000;

export function logsView(name) {
  const log = followedLog(name);
  const oninput = ({ target }) => log.showOnly(target.value);
  const filter = input({
    type: "search",
    name: "filter",
    placeholder: "Filter",
    "aria-label": "Filter the lines",
    oninput,
  });
  return { node: card("Logs", filter, log.node), update: log.update };
}

/** It keeps to the last line, unless the reader has scrolled up. */
export function followedLog(name) {
  const node = h("ol.log", { tabindex: 0, "aria-label": `The log of ${name}` });
  let [after, wanted, started] = [0, "", live.history.started];
  const sift = (item) => (item.hidden = !item.textContent.toLowerCase().includes(wanted));

  async function newLines() {
    const path = `api/v1/${endpointPath(name)}/logs?lines=${MOST_LINES}&after=${after}`;
    // An endpoint has no log until its first deploy has begun, and the shell tells of a lost server.
    const { lines } = await get(path).catch(() => ({ lines: [] }));
    after = lines.at(-1)?.number ?? after;
    return lines;
  }

  async function read() {
    if (started !== live.history.started) {
      [after, started] = [0, live.history.started]; // A new server numbers its lines from 1.
      fill(node);
    }
    const items = (await newLines()).map(item);
    const isAtTheEnd = node.scrollHeight - node.scrollTop - node.clientHeight < 24;
    items.forEach(sift);
    node.append(...items);
    while (node.childElementCount > MOST_LINES) node.firstChild.remove();
    if (isAtTheEnd) node.scrollTop = node.scrollHeight;
  }

  function showOnly(text) {
    wanted = text.toLowerCase();
    [...node.children].forEach(sift);
  }

  return { node, update: oneAtATime(read), showOnly, skipWhatIsThere: newLines };
}

const item = ({ time, version, text }) =>
  h(
    "li",
    { class: !version && "own" },
    h("span.faint", clock(time)),
    h("span.faint", version ? `v${version}` : "server"),
    h("span.text", text),
  );
