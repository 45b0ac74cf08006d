// What goes with an input. Settings are { node, applied }, and `applied` adds them to a call.

import { h } from "../dom.js";
import { field, input, numberInput } from "../parts.js";
import { controlFor } from "./values.js";

// The page draws answers itself, so it never asks the server for a picture of one.
const ABOUT_PICTURES = ["draw", "format"];

export function settingsFor({ gives, schema }) {
  const topK = (placeholder) => numberInput({ name: "top_k", min: 1, step: 1, placeholder });
  const usual =
    {
      classes: { "Labels to show": topK("5") },
      boxes: {
        "Least score": numberInput({ name: "threshold", min: 0, max: 1, placeholder: "the model's" }),
        "Most boxes": topK("all"),
      },
    }[gives] ?? {};
  const taken = [...ABOUT_PICTURES, ...Object.values(usual).map((each) => each.name)];
  const others = schema.parameters.filter(({ name }) => !taken.includes(name)).map(parameterControl);
  const given = () =>
    [...Object.values(usual).map(({ name, value }) => [name, value]), ...others.map((each) => each.pair())].filter(
      ([, value]) => value,
    );
  const fields = (nodes) => nodes.length > 0 && h("div.fields", nodes);
  return {
    node: h(
      "div.stack",
      fields(Object.entries(usual).map(([title, control]) => field(title, control))),
      others.length > 0 && h("details", h("summary", "Parameters"), fields(others.map((each) => each.node))),
    ),
    applied: (call) => ({ ...call, query: Object.fromEntries(given()) }),
  };
}

/** In a query, a string goes without its quotes. */
function parameterControl({ name, meaning, schema }) {
  const { node, json } = controlFor(name, { ...schema, description: meaning }, { isBrief: true });
  return { node, pair: (text = json()) => [name, text?.startsWith('"') ? JSON.parse(text) : text] };
}

/** A handler may choose what to do by it. */
export function contentType() {
  const control = input({ name: "type", placeholder: "as the body suggests", pattern: "[ -~]*" });
  return {
    node: h("div.fields", field("Content type", control)),
    applied: (call) => ({ ...call, query: {}, type: control.value.trim() || call.type }),
  };
}
