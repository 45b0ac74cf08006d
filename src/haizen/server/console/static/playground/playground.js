// Try an endpoint: an input that fits its task, its answer, and the same call as code.
//
// A call is { query, type, body }, whose body is a string or a File, or else { query, parts }, which is multipart.

import { getModel, refusalIn, send } from "../api.js";
import { fill, h, onChange } from "../dom.js";
import { duration, sentence } from "../format.js";
import { endpoint, oneAtATime } from "../live.js";
import { badge, button, card, choice, empty, form, problem, submit } from "../parts.js";
import { showAnswer } from "./answers.js";
import { inputsFor } from "./inputs.js";
import { snippetCard } from "./snippets.js";

export function playgroundView(name) {
  const node = h("div.stack");
  let bench = null;
  // A new version that is called like the old one keeps what was typed.
  const build = onChange((signature, schemas) => {
    bench?.stop();
    bench = workbench(name, signature, schemas);
    fill(node, bench.nodes);
  });
  let described;
  const update = oneAtATime(async () => {
    const { version } = endpoint(name);
    if (bench && version === described) return;
    try {
      const { signature, schemas } = await getModel(name);
      described = version;
      build(signature, schemas);
    } catch (refusal) {
      if (!bench) fill(node, h("section.card", empty("It cannot answer yet", h("p", sentence(refusal.message)))));
    }
  });
  const paste = (event) => event.clipboardData.files.length && bench?.take(event.clipboardData.files[0]);
  addEventListener("paste", paste);
  return {
    node,
    update,
    close() {
      removeEventListener("paste", paste);
      bench?.stop();
    },
  };
}

function workbench(name, signature, schemas) {
  const inputs = inputsFor(signature, schemas);
  let [input] = inputs.values();
  let [running, hasANewerFile] = [null, false];
  const [place, facts] = [h("div", input.node), h("div.aside", { role: "status" })];
  const answer = h(
    "div.stack.answer",
    empty("No answer yet", h("p", "Requests from here are real, and count in the charts.")),
  );
  const stop = button("Stop", () => running?.abort(), { hidden: true });
  const snippet = snippetCard((query) => urlOf(name, query), signature);

  async function run() {
    hasANewerFile = false;
    const call = input.call();
    running = new AbortController();
    stop.hidden = false;
    const started = performance.now();
    const elapsed = (ended = performance.now()) => duration((ended - started) / 1000);
    let status = [];
    try {
      const response = await send(urlOf(name, call.query), { method: "POST", signal: running.signal, ...bodyOf(call) });
      const version = response.headers.get("x-haizen-version");
      status = [badge(response.ok ? "succeeded" : "failed", response.status), version && h("span", `v${version}`)];
      fill(facts, status);
      facts.scrollIntoView({ block: "nearest" }); // On a phone, the answer is below the input.
      if (!response.ok) throw await refusalIn(response);
      const ended = await showAnswer(answer, response, call, signature);
      fill(facts, status, h("span", elapsed(ended)));
    } catch (error) {
      const isStopped = error.name === "AbortError";
      fill(facts, status, h("span", isStopped ? `stopped after ${elapsed()}` : elapsed()));
      if (!isStopped) fill(answer, problem(error.message));
    }
    if (document.activeElement === stop) entry.querySelector("[type=submit]").focus();
    stop.hidden = true;
    running = null;
    if (hasANewerFile) await run();
  }

  function onFile() {
    drawSnippet();
    if (!entry.checkValidity()) return;
    hasANewerFile = true;
    if (running) running.abort();
    else entry.requestSubmit();
  }

  const entry = form(run, place, h("div.actions", submit("Run"), stop, h("small.shortcut", "Ctrl + Enter")));
  const drawSnippet = () => snippet.show(input.call({ isDraft: true }));
  entry.oninput = entry.onchange = drawSnippet;
  entry.addEventListener("file", onFile);
  entry.addEventListener("keydown", (event) => {
    if (event.key === "Enter" && (event.ctrlKey || event.metaKey)) (event.preventDefault(), entry.requestSubmit());
  });
  drawSnippet();

  function choose(title) {
    input = inputs.get(title);
    fill(place, input.node);
    drawSnippet();
  }

  const forms = inputs.size > 1 && choice("Send", [...inputs.keys()], choose);
  return {
    nodes: [
      h(
        "div.pair.playground",
        card("Input", forms, schemas.documentation && h("p.documentation", schemas.documentation), entry),
        h("section.card", h("div.card-head", h("h2", "Answer"), facts), answer),
      ),
      snippet.node,
    ],
    take: (file) => input.take?.(file),
    stop: () => running?.abort(),
  };
}

function urlOf(name, query) {
  const url = new URL(`predict/${encodeURIComponent(name)}`, document.baseURI);
  url.search = new URLSearchParams(query);
  url.username = url.password = "";
  return url.href;
}

function bodyOf({ type, body, parts }) {
  if (!parts) return { headers: { "Content-Type": type }, body };
  const fields = new FormData();
  // As a Blob, a text keeps its line ends, which FormData would make CRLF.
  for (const [name, value] of parts) fields.append(name, value instanceof File ? value : new Blob([value]));
  return { body: fields };
}
