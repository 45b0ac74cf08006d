// The four live charts, of one endpoint or of all.

import { h } from "../dom.js";
import { duration, number } from "../format.js";
import { live } from "../live.js";
import { quantile } from "../metrics.js";
import { timeline } from "./timeline.js";

export const RECENT_SECONDS = 10;

export const rate = (field) => (interval) => interval[field] / interval.span;
export const meanLatency = (interval) => interval.seconds / interval.requests;
export const errorShare = (interval) => (interval.failed + interval.refused) / interval.requests;

const series = (title, value, format, tone, drawn) => ({ title, value, format, tone, drawn });
const perSecond = (value) => (Number.isFinite(value) ? `${number(Number(value.toFixed(2)))}/s` : number(value));

const CHARTS = [
  {
    title: "Requests",
    series: [series("answered", rate("requests"), perSecond, "first", "area")],
    axis: number,
    least: 1,
  },
  {
    title: "Latency",
    series: [
      series("mean", meanLatency, duration, "first", "area"),
      series("p95, about", (interval) => quantile(interval, 0.95), duration, "second", "line"),
    ],
    axis: duration,
    least: 0.001,
  },
  {
    title: "Queue",
    series: [
      series("waiting", (interval) => interval.waiting, number, "first", "area"),
      series("mean wait", (interval) => interval.waited / interval.batches, duration),
    ],
    axis: number,
    least: 2,
  },
  {
    title: "Errors",
    series: [
      series("failed, 5xx", rate("failed"), perSecond, "bad", "area"),
      series("refused, 4xx", rate("refused"), perSecond, "busy", "line"),
    ],
    axis: number,
    least: 1,
  },
];

export function vitals(name) {
  if (!live.state.has_metrics) {
    return {
      node: h("p.notice", "The charts need a key for all endpoints, and this one is for only some."),
      update() {},
    };
  }
  const charts = CHARTS.map(timeline);
  return {
    node: h(
      "div.vitals",
      charts.map((chart) => chart.node),
    ),
    update() {
      const recent = live.history.recent(name, RECENT_SECONDS);
      for (const chart of charts) chart.update(live.history.of(name), recent);
    },
  };
}
