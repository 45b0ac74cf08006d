// A call as code to paste elsewhere. The key is named by its variable, and never written out.

import { fill, h } from "../dom.js";
import { isJson } from "../format.js";
import { live } from "../live.js";
import { button, card, choice, toast } from "../parts.js";
import { JSON_TYPE } from "./values.js";

const LANGUAGES = { curl: asCurl, Python: asPython };

export function snippetCard(urlOf, { gives }) {
  const code = h("pre.command.snippet", { tabindex: 0, "aria-label": "The call as code" });
  let [language, call] = ["curl", null];
  const draw = () => fill(code, LANGUAGES[language](call, urlOf(call.query), gives, Boolean(live.state?.needs_key)));

  async function copy() {
    try {
      await navigator.clipboard.writeText(code.textContent);
    } catch {
      // Over plain HTTP, only a page from this machine has that clipboard.
      getSelection().selectAllChildren(code);
      if (!document.execCommand("copy")) return toast("The code is selected, for you to copy.");
    }
    toast(`Copied as ${language}.`);
  }

  const languages = choice("Language", Object.keys(LANGUAGES), (title) => ((language = title), draw()));
  return {
    node: card("The same call, as code", [languages, button("Copy", copy)], code),
    show: (next) => ((call = next), draw()),
  };
}

const quoted = (word) => (/^[\w@%+=:,./-]+$/.test(word) ? word : `'${word.replaceAll("'", "'\\''")}'`);

function asCurl({ type, body, parts }, url, gives, needsKey) {
  const part = ([name, value]) =>
    value instanceof File
      ? `-F ${quoted(`${name}=@"${value.name.replace(/["\\]/g, "\\$&")}"`)}`
      : `--form-string ${quoted(`${name}=${value}`)}`;
  const lines = [
    `curl ${gives === "stream" ? "-N " : ""}${quoted(url)}`,
    needsKey && '-H "Authorization: Bearer $HAIZEN_API_KEY"',
    type && `-H ${quoted(`Content-Type: ${type}`)}`,
    parts?.map(part) ??
      (body instanceof File ? `--data-binary ${quoted(`@${body.name}`)}` : `--data-raw ${quoted(body)}`),
    gives === "image" && `-o ${pictureName(body)}`,
  ];
  return lines.flat().filter(Boolean).join(" \\\n  ");
}

const pictureName = (sent) => (sent.type === "image/jpeg" ? "answer.jpg" : "answer.png");

const CONSTANTS = { true: "True", false: "False", null: "None" };
const string = JSON.stringify;
const dictionary = (pairs) => `{${pairs.map(([name, code]) => `${string(name)}: ${code}`).join(", ")}}`;
const opened = (file) => `open(${string(file.name)}, "rb")`;

/** From the text, so that numbers stay as they were typed. */
const literal = (json) =>
  json
    .trim()
    .replace(/"(?:[^"\\]|\\.)*"|true|false|null|\n/g, (token) =>
      token === "\n" ? "\n    " : (CONSTANTS[token] ?? string(JSON.parse(token))),
    );

function asPython({ type, body, parts }, url, gives, needsKey) {
  const isLiteral = type === JSON_TYPE && typeof body === "string" && isJson(body) && body.trim() !== "null";
  const headers = [
    needsKey && ["Authorization", '"Bearer " + os.environ["HAIZEN_API_KEY"]'],
    type && !isLiteral && ["Content-Type", string(type)],
  ].filter(Boolean);
  const sent = () => {
    if (parts)
      return `files=${dictionary(parts.map(([name, value]) => [name, value instanceof File ? opened(value) : `(None, ${string(value)})`]))}`;
    if (isLiteral) return `json=${literal(body)}`;
    return `data=${body instanceof File ? opened(body) : `${string(body)}.encode()`}`;
  };
  const given = [
    string(url),
    headers.length && `headers=${dictionary(headers)}`,
    sent(),
    gives === "stream" && "stream=True",
  ];
  return [
    `${needsKey ? "import os\n\n" : ""}import requests\n\nresponse = requests.post(`,
    ...given.filter(Boolean).map((each) => `    ${each},`),
    ")\nresponse.raise_for_status()",
    reading(gives, body),
  ].join("\n");
}

function reading(gives, sent) {
  if (gives === "stream") {
    const loop = 'for piece in response.iter_content(None, decode_unicode=True):\n    print(piece, end="", flush=True)';
    return `response.encoding = "utf-8"\n${loop}`;
  }
  if (gives === "image")
    return `with open(${string(pictureName(sent))}, "wb") as file:\n    file.write(response.content)`;
  return gives === "value" || gives === "reply" ? "print(response.text)" : "print(response.json())";
}
