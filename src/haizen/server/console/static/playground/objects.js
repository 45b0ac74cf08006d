// A field for each part of an instance that is an object, such as a query and its documents.

import { h } from "../dom.js";
import { field } from "../parts.js";
import { controlFor, JSON_TYPE, jsonObject } from "./values.js";

export function objectInput({ properties = {}, required = [] }, settings) {
  const fields = Object.entries(properties).map(([name, schema]) => {
    const isRequired = required.includes(name);
    const isTexts = schema.type === "array" && schema.items?.type === "string";
    return { name, ...(isTexts ? linesControl(name, isRequired) : controlFor(name, schema, { isRequired })) };
  });
  function call() {
    const given = fields.map(({ name, json }) => [name, json()]).filter(([, value]) => value !== null);
    return settings.applied({ body: jsonObject(given), type: JSON_TYPE });
  }
  const nodes = fields.map((each) => each.node);
  return { node: h("div.stack", h("div.fields", nodes), settings.node), call };
}

function linesControl(name, isRequired) {
  const area = h("textarea", { name, rows: 5, required: isRequired });
  const lines = () => area.value.split("\n").filter((line) => line.trim());
  return {
    node: h("div.wide", field(name, area, "One on each line")),
    json: () => (lines().length ? JSON.stringify(lines()) : null),
  };
}
