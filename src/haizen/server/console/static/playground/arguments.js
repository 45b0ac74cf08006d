// A field for each parameter of a Python function or a pipeline, sent in the plainest form that holds them.

import { h } from "../dom.js";
import { dropZone } from "./drop.js";
import { controlFor, JSON_TYPE, jsonObject, TEXT_TYPE } from "./values.js";

const FILE_KINDS = { image: "photo", bytes: "file" };

export function argumentsInput(parameters, { parameters: schemas = {}, required = [], components }) {
  const fields = parameters.map(({ name, takes }, position) => {
    const isRequired = required.includes(name);
    if (!FILE_KINDS[takes]) {
      const { node, json } = controlFor(name, schemas[name] ?? {}, { isRequired, isBrief: position > 0, components });
      return { name, node, read: json };
    }
    const zone = dropZone(FILE_KINDS[takes], { name, isRequired });
    return { name, node: h("div.field.wide", h("span.title", name), zone.node), read: zone.file, take: zone.take };
  });

  function call({ isDraft } = {}) {
    const given = fields.map(({ name, read }) => [name, read(isDraft)]).filter(([, value]) => value !== null);
    const [[firstName, first] = [], ...others] = given;
    const isFirstGiven = firstName === parameters[0].name;
    if (others.some(isAFile) || (first instanceof File && !isFirstGiven))
      return { query: {}, parts: given.map(asAField) };
    const query = Object.fromEntries(others.map(asAField));
    if (first instanceof File) return { query, body: first, type: "application/octet-stream" };
    if (isFirstGiven && parameters[0].takes === "text") return { query, body: JSON.parse(first), type: TEXT_TYPE };
    return { query: {}, body: isFirstGiven && parameters.length === 1 ? first : jsonObject(given), type: JSON_TYPE };
  }

  return {
    node: h(
      "div.fields",
      fields.map((each) => each.node),
    ),
    call,
    take: fields.find((each) => each.take)?.take,
  };
}

const isAFile = ([, value]) => value instanceof File;

/** In a query or a form, a string goes without its quotes. */
const asAField = ([name, value]) => [
  name,
  typeof value === "string" && value.startsWith('"') ? JSON.parse(value) : value,
];
