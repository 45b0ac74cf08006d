// A text with the parts that a model found in it marked.

import { h } from "../dom.js";

/** Each span has a `start` and an `end`, and perhaps a `label` and a `tone`. */
export function withSpans(text, spans) {
  const characters = [...text]; // The server counts code points, where a string's own index counts halves of some.
  const between = (start, end) => characters.slice(start, end).join("");
  let done = 0;
  const parts = spans
    .toSorted((a, b) => a.start - b.start)
    .map(({ start, end, label, tone = "first" }) => {
      if (start < done || end <= start) return null;
      const before = between(done, start);
      done = end;
      return [before, h("mark", { class: tone, "data-label": label }, between(start, end))];
    });
  return h("pre.output.prose.marked", { tabindex: 0 }, parts, between(done));
}
