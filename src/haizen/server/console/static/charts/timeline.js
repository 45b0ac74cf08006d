// A live chart of one or two measures. The pointer, or the arrow keys, read any moment of it.

import { h, patch, svg } from "../dom.js";
import { clock } from "../format.js";
import { LONGEST_SECONDS } from "../metrics.js";
import { canvas, path, scale, ticks } from "./canvas.js";

const HEIGHT = 128;
const [RIGHT, TOP, BOTTOM] = [4, 8, 20];
const DIGIT_WIDTH = 7;
const WINDOWS = [60, 120, 300, LONGEST_SECONDS];

/** A series has a `title`, a `tone`, a `value` of an interval and its `format`. With no `drawn`, it is only a figure. */
export function timeline({ title, series, axis, least }) {
  let [intervals, recent, chosenTime] = [[], null, null];
  let x;
  const figures = h("dl.figures");
  const when = h("div.aside");
  const label = `${title} over time. The left and right arrows read each moment.`;
  const plot = canvas(HEIGHT, { tabindex: 0, "aria-label": label }, draw);
  const chosen = () => intervals.find((each) => each.time === chosenTime);

  function draw(width) {
    const end = intervals.at(-1)?.time ?? 0;
    const seconds = WINDOWS.find((each) => each >= end - (intervals[0]?.time ?? 0)) ?? LONGEST_SECONDS;
    const lines = series.filter((each) => each.drawn);
    const values = lines.flatMap((each) => intervals.map(each.value)).filter(Number.isFinite);
    const levels = ticks(Math.max(least, ...values), 2);
    const left = 7 + DIGIT_WIDTH * Math.max(...levels.slice(1).map((level) => axis(level).length));
    const y = scale(0, levels.at(-1), HEIGHT - BOTTOM, TOP);
    x = scale(end - seconds, end, left, width - RIGHT);
    const at = chosen();
    return [
      levels.map((level) => [
        svg("path.rule", {
          d: path([
            [left, y(level)],
            [width - RIGHT, y(level)],
          ]),
        }),
        svg("text.end", { x: left - 7, y: y(level) + 4 }, level ? axis(level) : "0"),
      ]),
      svg("text", { x: left, y: HEIGHT - 3 }, `${seconds / 60} min ago`),
      svg("text.end", { x: width - RIGHT, y: HEIGHT - 3 }, "now"),
      lines.toReversed().map((each) => svg("g", { class: each.tone }, shapes(each, y))),
      at &&
        svg("path.cursor", {
          d: path([
            [x(at.time), TOP],
            [x(at.time), y(0)],
          ]),
        }),
    ];
  }

  function shapes({ value, drawn }, y) {
    return runs(intervals, value).map((run) => {
      const points = run.map((each) => [x(each.time), y(value(each))]);
      const floor = [
        [points.at(-1)[0], y(0)],
        [points[0][0], y(0)],
      ];
      if (run.length === 1) return svg("circle.point", { cx: points[0][0], cy: points[0][1], r: 2.5 });
      return [
        drawn === "area" && svg("path.area", { d: path([...points, ...floor]) }),
        svg("path.line", { d: path(points) }),
      ];
    });
  }

  function redraw() {
    const at = chosen();
    const figure = ({ title, tone, value, format, drawn }) =>
      h("div", h("dt", drawn && h("span.swatch", { class: tone }), title), h("dd", format(value(at ?? recent))));
    patch(figures, series.map(figure));
    patch(when, at && clock(at.time));
    plot.redraw();
  }

  function choose(interval) {
    chosenTime = interval?.time ?? null;
    redraw();
  }

  plot.node.onpointermove = (event) => {
    const place = event.clientX - plot.node.getBoundingClientRect().left;
    const distance = (each) => Math.abs(x(each.time) - place);
    choose(intervals.toSorted((a, b) => distance(a) - distance(b))[0]);
  };
  plot.node.onpointerleave = plot.node.onblur = () => choose(null);
  plot.node.onfocus = () => (figures.ariaLive = "polite");
  plot.node.addEventListener("blur", () => (figures.ariaLive = "off"));
  plot.node.onkeydown = (event) => {
    const position = chosen() ? intervals.indexOf(chosen()) : intervals.length;
    const next = { ArrowLeft: Math.max(0, position - 1), ArrowRight: position + 1, Home: 0, End: -1 }[event.key];
    if (next === undefined) return;
    event.preventDefault();
    choose(intervals[next]);
  };

  return {
    node: h("section.card.timeline", h("div.card-head", h("h2", title), when), figures, plot.node),
    update(history, latest) {
      [intervals, recent] = [history, latest];
      redraw();
    },
  };
}

/** The stretches that have a value throughout, and no missed reading. */
function runs(intervals, value) {
  const found = [[]];
  for (const each of intervals) {
    const before = found.at(-1).at(-1);
    if (before && (!Number.isFinite(value(each)) || each.time - each.span > before.time + 0.5)) found.push([]);
    if (Number.isFinite(value(each))) found.at(-1).push(each);
  }
  return found.filter((run) => run.length);
}

export function sparkline(values) {
  const shown = values.slice(-30);
  const y = scale(0, Math.max(1e-9, ...shown), 21, 2);
  const points = shown.map((value, position) => [72 - (shown.length - 1 - position) * 2.4, y(value)]);
  return svg(
    "svg.sparkline.first",
    { width: 74, height: 23, "aria-hidden": "true" },
    svg("path.line", { d: path(points) }),
  );
}
