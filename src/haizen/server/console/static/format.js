// Numbers, times and JSON as people read them.

export const NOTHING = "–";

const THREE_DIGITS = new Intl.NumberFormat("en", { maximumSignificantDigits: 3 });
const WHOLE = new Intl.NumberFormat("en", { maximumFractionDigits: 0 });
const isNumber = Number.isFinite;

export const number = (value) =>
  isNumber(value) ? (Math.abs(value) >= 100 ? WHOLE : THREE_DIGITS).format(value) : NOTHING;

export const counted = (count, noun) => `${number(count)} ${noun}${count === 1 ? "" : "s"}`;

export function duration(seconds) {
  if (!isNumber(seconds)) return NOTHING;
  if (seconds >= 1) return `${number(seconds)} s`;
  return `${number(seconds < 0.001 ? Number((1000 * seconds).toFixed(3)) : 1000 * seconds)} ms`;
}

/** Rounded down, so that nothing short of all reads as 100%. */
export const percent = (share) => (isNumber(share) ? `${Math.floor(1000 * share + 1e-9) / 10}%` : NOTHING);

export const bytes = (size) =>
  size < 1e3 ? `${size} B` : size < 1e6 ? `${number(size / 1e3)} kB` : `${number(size / 1e6)} MB`;

export const clock = (seconds) => new Date(1000 * seconds).toLocaleTimeString("en-GB");

export function moment(seconds) {
  if (!(seconds > 0 && seconds < 1e10)) return NOTHING;
  return new Date(1000 * seconds).toLocaleString("en-GB", { dateStyle: "medium", timeStyle: "short" });
}

export const sentence = (text) => text && text[0].toUpperCase() + text.slice(1).replace(/(?<![.?!]|\n\n[^]*)$/, ".");

const GIVEN = { classes: "labels", vector: "embedding" };

/** What an endpoint does, as in "image → labels". */
export function task({ takes, gives, versions }) {
  if (versions.some((each) => each.build === "pipeline")) return "pipeline";
  if (takes === "request") return "handler";
  if (takes === "arguments") return gives === "stream" ? "function, streams" : "function";
  return takes ? `${takes === "object" ? "fields" : takes} → ${GIVEN[gives] ?? gives}` : "";
}

export const sum = (values) => values.reduce((total, value) => total + value, 0);

/** An int64 keeps all its digits, as a BigInt, where the browser can tell them. */
export const parseJson = (text) =>
  JSON.parse(text, (_, value, context) =>
    isNumber(value) && !Number.isSafeInteger(value) && /^-?\d+$/.test(context?.source) ? BigInt(context.source) : value,
  );

export function isJson(text) {
  try {
    JSON.parse(text);
    return true;
  } catch {
    return false;
  }
}

/** Whatever is short, and any list of plain values, stays on one line. */
export function prettyJson(value, indent = "") {
  if (typeof value === "bigint") return String(value);
  if (value === null || typeof value !== "object") return JSON.stringify(value);
  const isList = Array.isArray(value);
  const [open, close] = isList ? "[]" : "{}";
  const inner = `${indent}  `;
  const items = Object.entries(value).map(
    ([key, item]) => (isList ? "" : `${JSON.stringify(key)}: `) + prettyJson(item, inner),
  );
  const line = items.join(", ");
  const isPlain = isList && value.every((item) => item === null || typeof item !== "object");
  if (isPlain || (line.length < 64 && !line.includes("\n"))) return open + line + close;
  return `${open}\n${inner}${items.join(`,\n${inner}`)}\n${indent}${close}`;
}
