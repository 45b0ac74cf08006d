// Bars, made of plain elements so that they follow any width.

import { h } from "../dom.js";

export const SERIES_TONES = ["first", "second", "third", "fourth", "fifth"];

/** One amount, as a share of the longest that it could be. */
export const bar = (share, tone = "first") =>
  h("span.bar", { class: tone, "aria-hidden": "true" }, h("span", { style: { width: width(share) } }));

export const shareBar = (share, text, tone) => h("span.share", bar(share, tone), text);

const width = (share) => `${100 * Math.min(1, Math.max(0, share || 0))}%`;

/** The parts of a whole. Each has a `title`, an `amount` and a `tone`. */
export function stacked(parts) {
  const part = ({ title, amount, tone }) => h("span", { class: tone, title, style: { "flex-grow": amount / most } });
  const most = Math.max(...parts.map((each) => each.amount));
  return h("span.stacked", { "aria-hidden": "true" }, parts.filter((each) => each.amount > 0).map(part));
}

/** Each row has a `title`, a `share`, a `text` and perhaps a `tone`. */
export const bars = (rows) =>
  h(
    "ol.bars",
    rows.map(({ title, share, text, tone }) =>
      h("li", h("span.name", title), bar(share, tone), h("span.amount", text)),
    ),
  );

/** The figures under a stacked bar. Each part also has a `text`, and perhaps a `hint`. */
export const legend = (parts) =>
  h(
    "dl.legend",
    parts.map(({ title, tone, text, hint }) =>
      h("div", h("dt", h("span.swatch", { class: tone }), title), h("dd", text, hint && h("small", hint))),
    ),
  );
