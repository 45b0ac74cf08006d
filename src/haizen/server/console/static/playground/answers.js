// Show an answer by what it is, so that a handler's labels or a function's boxes are drawn like a model's.

import { bars, SERIES_TONES } from "../charts/bars.js";
import { fill, h } from "../dom.js";
import { bytes, counted, isJson, number, parseJson, percent, prettyJson } from "../format.js";
import { column, problem, table } from "../parts.js";
import { compared, framed, pictureOf, withBoxes, withMasks } from "./pictures.js";
import { withSpans } from "./spans.js";

const MOST_CHARACTERS = 200_000;
const MOST_ROWS = 100;
const MOST_CELLS = 4096;
const NOTICES = {
  "x-haizen-truncated": "The text was cut to",
  "x-haizen-unseen": "The model has not seen the category in",
};

/** Returns when its last byte came, by `performance.now`. */
export async function showAnswer(place, response, call, signature) {
  const type = response.headers.get("content-type") ?? "";
  const isStreamed =
    signature.gives === "stream" || (signature.gives === "reply" && !response.headers.has("content-length"));
  if (isStreamed && /^text\/|ndjson/.test(type)) return showStream(place, response, type).then(() => performance.now());
  const [body, ended] = [await response.blob(), performance.now()];
  const sent = call.body ?? call.parts.map(([, value]) => value).find((each) => each instanceof File);
  const notices = Object.entries(NOTICES).filter(([name]) => response.headers.has(name));
  fill(
    place,
    notices.map(([name, words]) => h("p.notice.busy", `${words} ${response.headers.get(name)}.`)),
    (await asPicture(body, sent)) ?? (await asText(body, sent, signature)) ?? asDownload(body),
  );
  return ended;
}

async function showStream(place, response, type) {
  const output = textBox("", type.startsWith("text/plain"));
  const reader = response.body.pipeThrough(new TextDecoderStream()).getReader();
  const text = output.appendChild(new Text());
  output.classList.add("flowing");
  fill(place, output);
  try {
    for (let piece; !(piece = await reader.read()).done;) {
      text.appendData(piece.value);
      text.deleteData(0, Math.max(0, text.length - MOST_CHARACTERS));
      output.scrollTop = output.scrollHeight;
    }
  } catch (error) {
    if (error.name === "AbortError") throw error;
    place.append(problem("the stream was cut off; the endpoint's log says why"));
  } finally {
    output.classList.remove("flowing");
  }
}

async function asPicture(body, sent) {
  const after = await pictureOf(body, "The answer");
  if (!after) return null;
  const before = await pictureOf(sent, "The original");
  const size = h("p.faint", `${after.naturalWidth} × ${after.naturalHeight} pixels · `, saveLink(body));
  return [before ? compared(before, after) : framed(after), size];
}

async function asText(body, sent, signature) {
  let text;
  try {
    text = new TextDecoder("utf-8", { fatal: true }).decode(await body.arrayBuffer());
  } catch {
    return null;
  }
  // A handler often names no type for its JSON.
  if (!(body.type.includes("json") || signature.gives === "reply") || !isJson(text)) return textBox(text, true);
  const value = parseJson(text);
  const [drawn, plain] = [await drawing(value, sent, signature), textBox(prettyJson(value))];
  return drawn ? [drawn, h("details", h("summary", "JSON"), plain)] : plain;
}

const saveLink = (body) => {
  const extension = /^image\/(\w+)$/.exec(body.type)?.[1] ?? "bin";
  function onclick(event) {
    event.preventDefault();
    const href = URL.createObjectURL(new Blob([body], { type: "application/octet-stream" }));
    h("a", { href, download: `answer.${extension}` }).click();
    URL.revokeObjectURL(href);
  }
  return h("a", { href: location.hash, onclick }, `Save ${bytes(body.size)}`);
};

const asDownload = (body) => h("p", `The answer is ${body.type || "binary"}. `, saveLink(body));

const textBox = (text, isProse) =>
  h(
    "pre.output",
    { class: isProse && "prose", tabindex: 0 },
    text.slice(0, MOST_CHARACTERS),
    text.length > MOST_CHARACTERS && `… and ${counted(text.length - MOST_CHARACTERS, "more character")}`,
  );

const isListOf = (value, test) => Array.isArray(value) && value.length > 0 && value.every(test);
const isScore = (value) => typeof value === "number" && value >= 0 && value <= 1;
const isRanked = (each) => typeof each?.label === "string" && Number.isFinite(each.score);
const isBox = (each) => isRanked(each) && isListOf(each.box, Number.isFinite) && each.box.length === 4;
const isSpan = (each) => Number.isInteger(each?.start) && Number.isInteger(each.end) && Number.isFinite(each.score);
const isPlace = (each) => Number.isInteger(each?.index) && Number.isFinite(each.score);
const isRegion = (each) => typeof each?.label === "string" && isScore(each.share) && each.mask?.b64;

async function drawing(value, sent, { name, gives, takes }) {
  const { documents, context } = (takes === "object" && isJson(sent) && JSON.parse(sent)) || {};
  if (Array.isArray(documents) && isListOf(value, isPlace)) return ranking(value, documents);
  if (typeof context === "string" && [value].flat().every(isSpan)) return passage([value].flat(), context);
  if (name === "tag-text" && Array.isArray(value) && value.every(isSpan)) return entities(value, sent);
  if (isListOf(value, isRegion)) return regions(value, await pictureOf(sent, "The photo"));
  if (gives === "boxes" ? Array.isArray(value) : isListOf(value, isBox))
    return boxes(value, await pictureOf(sent, "The photo"));
  if (isListOf(value, isRanked)) return labels(value);
  if (isListOf(value?.predictions, (each) => isListOf(each, isRanked))) return bestOfEach(value.predictions);
  if (gives === "vector" && isListOf(value, Number.isFinite)) return vector(value);
  // TorchServe's classifiers answer {label: probability}.
  const pairs = gives === "reply" && value?.constructor === Object ? Object.entries(value) : [];
  if (pairs.length > 1 && pairs.every(([, score]) => isScore(score))) {
    return labels(pairs.map(([label, score]) => ({ label, score })).sort((a, b) => b.score - a.score));
  }
  return null;
}

const scoreText = (score) => (isScore(score) ? percent(score) : number(score));

const labels = (ranked, toneOf = () => "first") =>
  bars(
    ranked
      .slice(0, MOST_ROWS)
      .map(({ label, score }) => ({ title: label, share: score, text: scoreText(score), tone: toneOf(label) })),
  );

function tonesOf(found) {
  const names = [...new Set(found.map((each) => each.label))];
  return (label) => SERIES_TONES[names.indexOf(label) % SERIES_TONES.length];
}

function ranking(places, documents) {
  const columns = [
    column("Index", (each) => each.index),
    column("Document", (each) => String(documents[each.index]), "long"),
    column("Score", (each) => scoreText(each.score), "amount"),
  ];
  return table(places.slice(0, MOST_ROWS), columns, (each) => each.index);
}

const passage = (answers, context) => [
  labels(answers.map(({ answer, score }) => ({ label: answer || "(no answer)", score }))),
  withSpans(context, answers.slice(0, 1)),
];

function entities(found, text) {
  const toneOf = tonesOf(found);
  return [
    withSpans(
      text,
      found.map((each) => ({ ...each, tone: toneOf(each.label) })),
    ),
    h("p.faint", found.length ? `${number(found.length)} found` : "Nothing was found."),
  ];
}

/** The largest classes are drawn, as many as there are colours. */
async function regions(found, picture) {
  const largest = found.toSorted((a, b) => b.share - a.share);
  const drawn = largest.slice(0, SERIES_TONES.length);
  const toneOf = (label) => tonesOf(drawn)(label) ?? "plain";
  const shares = largest.map(({ label, share }) => ({ label, score: share }));
  return [picture && (await withMasks(picture, drawn, toneOf)), labels(shares, toneOf)];
}

function boxes(found, picture) {
  const toneOf = tonesOf(found);
  const count = found.length
    ? `${counted(found.length, "object")}${found.length > 8 ? ", of which these score best" : ""}`
    : "Nothing was found.";
  return [picture && withBoxes(picture, found, toneOf), h("p.faint", count), labels(found.slice(0, 8), toneOf)];
}

function bestOfEach(predictions) {
  const rows = predictions.slice(0, MOST_ROWS).map(([best], position) => ({ ...best, row: position + 1 }));
  const columns = [
    column("Row", (each) => each.row),
    column("Label", (each) => each.label, "long"),
    column("Score", (each) => scoreText(each.score), "amount"),
  ];
  return [
    table(rows, columns, (each) => each.row),
    rows.length < predictions.length && h("p.faint", `The first ${rows.length} of ${number(predictions.length)}`),
  ];
}

function vector(values) {
  const shown = values.slice(0, MOST_CELLS);
  const largest = Math.max(...shown.map(Math.abs)) || 1;
  const cell = (value) =>
    h("span", {
      class: value < 0 ? "fourth" : "first",
      title: value,
      style: { "--strength": `${100 * Math.sqrt(Math.abs(value) / largest)}%` },
    });
  const length = Math.sqrt(values.reduce((total, value) => total + value * value, 0));
  return [
    h("div.vector", { "aria-hidden": "true" }, shown.map(cell)),
    h("p.faint", `${counted(values.length, "number")}, of length ${number(length)}`),
  ];
}
