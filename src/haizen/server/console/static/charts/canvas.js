// What the charts share: a drawing that follows its element's width, and round numbers for an axis.

import { h, patch, svg } from "../dom.js";

/** `draw` gets the width, and returns shapes. Text keeps its size at any width, which a scaled drawing's would not. */
export function canvas(height, attributes, draw) {
  const node = h("div.canvas", { role: "img", style: { height: `${height}px` }, ...attributes });
  function redraw() {
    const width = node.clientWidth;
    if (width) patch(node, svg("svg", { width, height, "aria-hidden": "true" }, draw(width)));
  }
  new ResizeObserver(redraw).observe(node);
  return { node, redraw };
}

/** From 0 to at least `most`, in about `count` round steps. */
export function ticks(most, count) {
  const unit = 10 ** Math.floor(Math.log10(most / count));
  const step = unit * [1, 2, 2.5, 5, 10].find((factor) => factor * unit * count >= most * (1 - 1e-9));
  return Array.from({ length: Math.ceil(most / step - 1e-9) + 1 }, (_, position) => position * step);
}

export const scale = (from, to, start, end) => (value) => start + ((value - from) / (to - from)) * (end - start);

export const path = (points) => points.map(([x, y], i) => `${i ? "L" : "M"}${x.toFixed(1)} ${y.toFixed(1)}`).join("");
