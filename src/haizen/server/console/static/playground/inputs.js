// The ways to give a model its input. Each is { node, call, take }, and `take` accepts a pasted file.
//
// `call` throws if the input is not whole, unless it is asked for a draft, which only the snippet shows.

import { h } from "../dom.js";
import { prettyJson } from "../format.js";
import { field } from "../parts.js";
import { argumentsInput } from "./arguments.js";
import { dropZone } from "./drop.js";
import { exampleOf, exampleOfRow, exampleOfTensors, shapeText } from "./examples.js";
import { objectInput } from "./objects.js";
import { contentType, settingsFor } from "./settings.js";
import { controlFor, JSON_TYPE, jsonObject, TEXT_TYPE } from "./values.js";

const MOST_COLUMN_FIELDS = 48;

/** By title, the likeliest first. */
export function inputsFor(signature, schemas) {
  const { takes, columns, inputs, schema } = signature;
  const settings = () => settingsFor(signature);
  function textWith(name) {
    const { text, [name]: other } = schema.instance.properties ?? {};
    return other && objectInput({ properties: { text, [name]: other }, required: ["text", name] }, settings());
  }
  const ways = {
    image: () => ({ Photo: fileInput("photo", settings()) }),
    text: () => ({
      "Your labels": textWith("labels"),
      Text: textInput({ title: "Text", type: TEXT_TYPE }, settings()),
      Pair: textWith("text_pair"),
    }),
    object: () => ({
      Fields: schema.instance.properties && objectInput(schema.instance, settings()),
      JSON: jsonInput(exampleOf(schema.instance, {}) ?? {}, null, settings()),
    }),
    arguments: () => ({ Arguments: argumentsInput(signature.parameters, schemas) }),
    rows: () => ({
      Fields: columns.length > 0 && columns.length <= MOST_COLUMN_FIELDS && rowInput(columns, settings()),
      JSON: jsonInput(exampleOfRow(columns), "One row, or a list of rows.", settings()),
      File: fileInput("table", settings()),
    }),
    tensors() {
      const [example, hint] = [exampleOfTensors(inputs), inputs.map(shapeText).join("; ")];
      const [JSON, File] = [
        jsonInput({ inputs: example ?? {} }, hint, settings()),
        fileInput("array", settings(), hint),
      ];
      return example ? { JSON, File } : { File, JSON };
    },
    request() {
      const File = fileInput("file", contentType());
      const JSON = jsonInput(signature.reads_instances ? { instances: [] } : {}, null, contentType());
      const Text = textInput({ title: "Body", type: TEXT_TYPE }, contentType());
      return signature.reads_instances ? { JSON, File, Text } : { File, Text, JSON };
    },
  };
  // Any other modality, such as one from another package, is sent as JSON or as a file.
  const other = () => ({ JSON: jsonInput({}, null, settings()), File: fileInput("file", settings()) });
  return new Map(Object.entries((ways[takes] ?? other)()).filter(([, way]) => way));
}

function fileInput(kind, settings, hint) {
  const zone = dropZone(kind, { hint });
  return {
    node: h("div.stack", zone.node, settings.node),
    take: zone.take,
    call({ isDraft } = {}) {
      const body = zone.file(isDraft);
      return settings.applied({ body, type: body.type || "application/octet-stream" });
    },
  };
}

function textInput({ title, type, text = "", hint }, settings) {
  const isCode = type === JSON_TYPE;
  const area = h(
    "textarea",
    { name: "body", rows: 8, required: true, class: isCode && "code", spellcheck: String(!isCode) },
    text,
  );
  return {
    node: h("div.stack", field(title, area, hint), settings.node),
    call: () => settings.applied({ body: area.value, type }),
  };
}

const jsonInput = (example, hint, settings) =>
  textInput({ title: "JSON", type: JSON_TYPE, text: prettyJson(example), hint }, settings);

function rowInput(columns, settings) {
  const cells = columns.map((column, position) => {
    const isListed = column.categories.length > 0 && !column.takes_unseen;
    const schema = isListed ? { enum: column.categories } : { type: column.kind === "text" ? "string" : column.kind };
    const options = { isRequired: column.is_used && !column.takes_missing, placeholder: "missing", isBrief: true };
    return controlFor(column.name || `column ${position + 1}`, { ...schema, examples: column.categories }, options);
  });
  function call() {
    const values = cells.map((each) => each.json() ?? "null");
    const body = columns[0].name
      ? jsonObject(columns.map(({ name }, i) => [name, values[i]]))
      : `[${values.join(", ")}]`;
    return settings.applied({ body, type: JSON_TYPE });
  }
  return {
    node: h(
      "div.stack",
      h(
        "div.fields",
        cells.map((each) => each.node),
      ),
      settings.node,
    ),
    call,
  };
}
