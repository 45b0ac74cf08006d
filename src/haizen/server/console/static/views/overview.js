// An endpoint at work: its charts, where its requests' time goes, and the versions that run.

import { bars, legend, SERIES_TONES, shareBar, stacked } from "../charts/bars.js";
import { vitals } from "../charts/vitals.js";
import { h, patch } from "../dom.js";
import { counted, duration, NOTHING, number, percent, sum } from "../format.js";
import { endpoint, live } from "../live.js";
import { badge, card, column, figures, remark, table } from "../parts.js";

const STAGES = ["queue", "decode", "engine", "encode", "handler"];
const STAGE_TONES = { engine: "first", decode: "second", handler: "third", queue: "fourth", encode: "fifth" };
// Workers report their stages now and then, so a shorter window would jump about.
const STAGES_SECONDS = 60;

export function overviewView(name) {
  const [charts, rest] = [vitals(name), h("div.stack")];
  return {
    node: h("div.stack", charts.node, rest),
    update() {
      charts.update();
      const counts = live.state.has_metrics && live.history.sinceTheStart(name);
      patch(rest, counts && timeCard(name, counts), versionsCard(endpoint(name), counts), counts && trustCard(counts));
    },
  };
}

function timeCard(name, sinceTheStart) {
  const recent = live.history.recent(name, STAGES_SECONDS);
  const isRecent = recent.requests >= 20;
  const { requests, seconds, stages, steps } = isRecent ? recent : sinceTheStart;
  const title = "Where a request's time goes";
  if (!requests) return card(title, null, h("p.faint", "No request has come yet."));
  const measured = STAGES.filter((stage) => stages[stage] > 0).map((stage) => [
    stage,
    stages[stage],
    STAGE_TONES[stage],
  ]);
  const whole = Math.max(seconds, sum(measured.map(([, amount]) => amount)));
  const other = ["transfer and the rest", whole - sum(measured.map(([, amount]) => amount)), "plain"];
  const parts = [...measured, other].map(([title, amount, tone]) => ({
    ...{ title, amount, tone },
    text: duration(amount / requests),
    hint: percent(amount / whole),
  }));
  const longest = Math.max(...Object.values(steps));
  const step = ([title, amount]) => ({
    title,
    share: amount / longest,
    text: duration(amount / requests),
    tone: "third",
  });
  return card(
    title,
    `The mean of ${counted(requests, "request")}, ${isRecent ? "in the last minute" : "since the start"}`,
    stacked(parts),
    legend(parts),
    longest > 0 && [h("h3", "Steps"), bars(Object.entries(steps).map(step))],
  );
}

function versionsCard({ versions }, counts) {
  const traffic = (each) =>
    shareBar(each.weight / 100, `${number(each.weight)}%`, SERIES_TONES[versions.indexOf(each) % 5]);
  const count = (field) => (each) => number(counts[field][each.version] ?? NaN);
  const columns = [
    column("Version", (each) => [`v${each.number}`, each.is_shadow && remark("shadow")], "lead"),
    column("State", (each) => badge(each.state)),
    column("Traffic", traffic),
    column("Build", (each) => each.build || NOTHING),
    column("Workers", (each) => number(each.workers), "amount"),
    counts && column("Requests", count("versionRequests"), "amount"),
    counts && column("Failed", count("versionErrors"), "amount"),
  ];
  return card(
    "Versions",
    null,
    versions.length ? table(versions, columns, (each) => each.number) : h("p.faint", "None runs."),
  );
}

function trustCard({ compared, disagreed, fallbacks, drift }) {
  if (!compared && !fallbacks && !Object.keys(drift).length) return null;
  return card(
    "Do the answers still hold?",
    Object.keys(drift).length > 0 && "Drift is the distance from the compiler's samples, 0 to 1",
    figures(
      compared > 0 && ["compared with the reference", number(compared)],
      compared > 0 && ["agreed", percent(1 - disagreed / compared)],
      (compared > 0 || fallbacks > 0) && ["fall-backs", number(fallbacks)],
      ...Object.entries(drift).map(([side, distance]) => [`drift of ${side}`, distance.toFixed(2)]),
    ),
  );
}
