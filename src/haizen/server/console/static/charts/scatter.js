// Each candidate's speed against its agreement. The best place is the top right.

import { svg } from "../dom.js";
import { number, percent } from "../format.js";
import { canvas, path, scale, ticks } from "./canvas.js";

const HEIGHT = 270;
const [LEFT, RIGHT, TOP, BOTTOM] = [48, 14, 62, 42];
const UNTIMED_WIDTH = 64;
const [LETTER_WIDTH, LINE_HEIGHT] = [7.2, 16];

/** Each point has a `name`, a `tone`, an `agreement` from 0 to 1, and a `speed` unless it was not timed. */
export function scatter(points, threshold) {
  const label = "Each build's speed against its agreement. The table below has the same figures.";
  return canvas(HEIGHT, { "aria-label": label }, (width) => draw(points, threshold, width)).node;
}

function draw(points, threshold, width) {
  const hasUntimed = points.some((each) => !each.speed);
  const [start, end, floor] = [LEFT + (hasUntimed ? UNTIMED_WIDTH : 0), width - RIGHT, HEIGHT - BOTTOM];
  const speeds = ticks(1.05 * Math.max(...points.map((each) => each.speed ?? 0)), width < 480 ? 3 : 6);
  const lowest = Math.min(threshold ?? 1, ...points.map((each) => each.agreement));
  const shortfalls = ticks(Math.min(1, Math.max(0.02, 1.25 * (1 - lowest))), 4);
  const x = scale(0, speeds.at(-1), start, end);
  const y = scale(1, 1 - shortfalls.at(-1), TOP, floor);
  const marks = points.map((each) => ({
    ...each,
    x: each.speed ? x(each.speed) : LEFT + UNTIMED_WIDTH / 2 - 6,
    y: y(each.agreement),
  }));
  return [
    shortfalls.map((each) => [
      svg("path.rule", {
        d: path([
          [LEFT, y(1 - each)],
          [end, y(1 - each)],
        ]),
      }),
      svg("text.end", { x: LEFT - 7, y: y(1 - each) + 4 }, percent(1 - each)),
    ]),
    speeds.map((each) =>
      svg("text", { class: x(each) > end - 20 ? "end" : "middle", x: x(each), y: floor + 18 }, number(each)),
    ),
    hasUntimed && svg("text.middle", { x: LEFT + UNTIMED_WIDTH / 2 - 6, y: floor + 18 }, "untimed"),
    svg("text.caption", { x: 0, y: 12 }, "↑ Agreement"),
    svg("text.caption.end", { x: end, y: HEIGHT - 4 }, "Inputs a second →"),
    threshold && [
      svg("rect.too-low", { x: LEFT, y: y(threshold), width: end - LEFT, height: floor - y(threshold) }),
      svg("path.threshold", {
        d: path([
          [LEFT, y(threshold)],
          [end, y(threshold)],
        ]),
      }),
      svg(
        "text.end.warning",
        { x: end - 6, y: Math.min(y(threshold) + 15, floor - 4) },
        `must agree on ${percent(threshold)}`,
      ),
    ],
    withLabels(marks, width).map(drawMark),
  ];
}

function drawMark({ name, tone, x, y, label }) {
  const isAbove = label.y < y;
  const tip = label.y + (isAbove ? LINE_HEIGHT : -LINE_HEIGHT) / 2;
  return svg(
    "g.mark",
    { class: tone },
    Math.abs(label.y - y) > 24 &&
      svg("path.leader", {
        d: path([
          [x, y],
          [x, tip],
        ]),
      }),
    tone === "good" && svg("circle.halo", { cx: x, cy: y, r: 12 }),
    svg("circle.point", { cx: x, cy: y, r: tone === "good" ? 7 : 5.5 }),
    svg("text.middle.name", { x: label.x, y: label.y + 4 }, name),
  );
}

/** Builds often tie, so each label takes the nearest free place above or below its point. */
function withLabels(marks, width) {
  const taken = marks.map(({ x, y }) => ({ x, y, width: 14 }));
  const isFree = (box) =>
    box.y > 20 &&
    box.y < HEIGHT - BOTTOM - 6 &&
    taken.every(
      (other) => Math.abs(other.x - box.x) > (other.width + box.width) / 2 || Math.abs(other.y - box.y) >= LINE_HEIGHT,
    );
  const winnerFirst = marks.toSorted((a, b) => (b.tone === "good") - (a.tone === "good"));
  return winnerFirst
    .map((mark) => {
      const size = mark.name.length * LETTER_WIDTH;
      const x = Math.min(Math.max(mark.x, LEFT + size / 2), width - size / 2);
      const places = [-21, 21, -38, 38, -55, 55, -72, 72].map((offset) => ({ x, y: mark.y + offset, width: size }));
      const label = places.find(isFree) ?? places[0];
      taken.push(label);
      return { ...mark, label };
    })
    .reverse();
}
