// The pieces that views are made of.

import { fill, h } from "./dom.js";
import { sentence } from "./format.js";

const TONES = {
  good: ["ready", "running", "succeeded", "online", "chosen"],
  busy: ["preparing", "restarting", "queued", "downloading", "trying"],
  bad: ["failed", "offline"],
};

export const link = (name, tab = "") => `#/endpoints/${encodeURIComponent(name)}${tab && `/${tab}`}`;

export const toneOf = (state) => Object.keys(TONES).find((tone) => TONES[tone].includes(state)) ?? "plain";
export const badge = (state, text = state) => h("span.badge", { class: toneOf(state) }, text);

export const pageHead = (title, ...rest) => h("div.page-head", h("h1", { tabindex: -1 }, title), rest);

export const card = (title, aside, ...parts) =>
  h("section.card", h("div.card-head", h("h2", title), aside && h("div.aside", aside)), parts);

export const empty = (title, ...parts) => h("div.empty", h("h2", title), parts);
export const problem = (message) => h("p.notice.bad", sentence(message));
export const remark = (text, tone) => text && h("span.remark", { class: tone }, text);
export const command = (text) => h("pre.command", text);

/** Each figure is its title and its text. */
export const figures = (...pairs) =>
  h(
    "dl.figures",
    pairs.filter(Boolean).map(([title, text]) => h("div", h("dt", title), h("dd", text))),
  );

/** A column is a title and a function of the row. On a phone, each row becomes a card. */
export function table(rows, columns, keyOf) {
  const heading = ({ title, kind }) => h("th", { scope: "col", class: kind }, title);
  const cell = (row, { title, kind, of }) => h("td", { class: kind, "data-title": title }, h("div", of(row)));
  const line = (row) =>
    h(
      "tr",
      { "data-key": keyOf(row) },
      shown.map((column) => cell(row, column)),
    );
  const shown = columns.filter(Boolean);
  return h("table", h("thead", h("tr", shown.map(heading))), h("tbody", rows.map(line)));
}

export const column = (title, of, kind) => ({ title, of, kind });

export const field = (title, control, hint) =>
  h("label.field", h("span.title", title), control, hint && h("span.hint", hint));

export const input = (attributes) =>
  h("input", { type: "text", autocomplete: "off", autocapitalize: "off", spellcheck: "false", ...attributes });

export const numberInput = (attributes) => input({ type: "number", step: "any", ...attributes });

/** Each option is its value and its title. */
export const select = (attributes, options, chosen) =>
  h(
    "select",
    attributes,
    options.map(([value, title]) => h("option", { value, selected: value === chosen }, title)),
  );

let choices = 0;

/** One of a few titles, of which the first is chosen. */
export function choice(label, titles, onChoice) {
  const name = `choice ${++choices}`;
  const option = (title, position) =>
    h("label", h("input", { type: "radio", name, checked: !position, onchange: () => onChoice(title) }), title);
  return h("div.choice", { role: "radiogroup", "aria-label": label }, titles.map(option));
}

/** `work` gets the form's values by name. While it runs, the form takes no second submit and keeps its focus. */
export function form(work, ...parts) {
  const trouble = h("div", { role: "alert" });
  const element = h("form.stack", parts, trouble);
  element.addEventListener("invalid", (event) => event.target.closest("details")?.setAttribute("open", ""), true);
  element.onsubmit = async (event) => {
    event.preventDefault();
    if (element.ariaBusy === "true") return;
    element.ariaBusy = "true";
    fill(trouble);
    try {
      await work(Object.fromEntries(new FormData(element)));
    } catch (error) {
      fill(trouble, problem(error.message));
      trouble.scrollIntoView({ block: "nearest" });
    }
    element.ariaBusy = "false";
  };
  return element;
}

export const button = (title, onclick, attributes) => h("button", { type: "button", onclick, ...attributes }, title);
export const submit = (title, tone = "primary") => h("button", { type: "submit", class: tone }, title);

/** `content` gets the function that closes it. The browser gives the focus back. */
export function dialog(title, content) {
  const element = h("dialog", { "aria-label": title, onclose: () => element.remove() });
  fill(
    element,
    h("h2", title),
    content(() => element.close()),
  );
  document.body.append(element);
  element.showModal();
}

/** It stays open until `work` is done, and shows why if that fails. */
export function confirmed(question, consequence, verb, work, tone = "danger") {
  dialog(question, (close) =>
    form(
      () => work().then(close),
      h("p", consequence),
      h("div.actions.end", button("Cancel", close), submit(verb, tone)),
    ),
  );
}

let toastTimer;

export function toast(message) {
  const place = document.getElementById("toast");
  fill(place, h("p", message));
  clearTimeout(toastTimer);
  toastTimer = setTimeout(() => fill(place), 5000);
}
