// A control for one value of a JSON Schema. Values stay JSON text, so that numbers are sent as they were typed.

import { h } from "../dom.js";
import { isJson, prettyJson } from "../format.js";
import { field, input, numberInput, select } from "../parts.js";
import { exampleOf, resolved } from "./examples.js";

export const JSON_TYPE = "application/json";
export const TEXT_TYPE = "text/plain; charset=utf-8";

export const jsonObject = (pairs) => `{${pairs.map(([name, json]) => `${JSON.stringify(name)}: ${json}`).join(", ")}}`;

/** Returns { node, json }. `json` gives null if the control was left empty. */
export function controlFor(name, given, { isRequired, isBrief, placeholder, components = {} }) {
  const schema = resolved(given, components);
  const attributes = { name, required: isRequired, placeholder: String(schema.default ?? placeholder ?? "") };
  const made = (control, read, isWide, ...more) => ({
    node: h("div", { class: isWide && "wide" }, field(name, control, schema.description), more),
    json: () => (control.value === "" ? null : read(control.value)),
  });
  const listed = schema.enum ?? (schema.type === "boolean" && [true, false]);
  if (listed) {
    const options = listed.map((each) => [JSON.stringify(each), String(each)]);
    return made(
      select({ name }, isRequired ? options : [["", `(${attributes.placeholder || "default"})`], ...options]),
      String,
    );
  }
  if (schema.type === "number" || schema.type === "integer") {
    const control = numberInput({ ...attributes, step: schema.type === "integer" ? 1 : "any" });
    return made(control, (text) => (isJson(text) ? text : JSON.stringify(Number(text))));
  }
  if (schema.type === "string" && isBrief) {
    const list = `values of ${name}`.replaceAll(/\s/g, "-");
    const suggested = h(
      "datalist",
      { id: list },
      (schema.examples ?? []).slice(0, 200).map((value) => h("option", { value })),
    );
    return made(input({ ...attributes, list }), JSON.stringify, false, suggested);
  }
  if (schema.type === "string") return made(h("textarea", { ...attributes, rows: 5 }), JSON.stringify, true);
  const example = isRequired ? exampleOf(schema, components) : null;
  const area = h(
    "textarea.code",
    { ...attributes, rows: isBrief ? 1 : 5, spellcheck: "false" },
    example !== null && prettyJson(example),
  );
  return made(area, (text) => (isJson(text) ? text : JSON.stringify(text)), true);
}
