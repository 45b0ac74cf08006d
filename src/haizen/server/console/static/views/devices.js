// A fleet's devices, as each last reported itself.

import { get } from "../api.js";
import { h, patch } from "../dom.js";
import { moment, NOTHING, number, sum } from "../format.js";
import { oneAtATime } from "../live.js";
import { badge, card, column, command, empty, figures, problem, remark, table } from "../parts.js";

const COLUMNS = [
  column("Device", (each) => [each.device, each.haizen && remark(`haizen ${each.haizen}`)], "lead"),
  column("Link", (each) => badge(each.online ? "online" : "offline")),
  column("Release", (each) => (each.version ? h("code", each.version) : "its own file")),
  column("State", state, "long"),
  column("Spooled", (each) => number(each.waiting), "amount"),
  column("Dropped", (each) => number(each.dropped), "amount"),
  column("Reported", (each) => moment(each.time), "amount"),
];

function state({ state, update, reason, problems }) {
  const text = state === "running" ? state : `${state} ${update || NOTHING}`;
  return [badge(state, text), [reason, ...problems].map((each) => remark(each, "bad"))];
}

export function devicesView() {
  const node = h("div.stack", h("p.faint", "Calling the roll…"));
  const read = () => get("api/v1/devices").then(fleetCard, (refusal) => problem(refusal.message));
  return { node, update: oneAtATime(async () => patch(node, await read())) };
}

function fleetCard({ fleet, broker, devices }) {
  if (!fleet) {
    const how = [
      h("p", "Give the server a group file that names the broker and the fleet:"),
      command("haizen serve --fleet group.yaml"),
    ];
    return h("section.card", empty("This server watches no fleet", how));
  }
  if (!devices.length) return card(fleet, broker, empty("No device of this fleet has reported"));
  const count = (test) => number(devices.filter(test).length);
  const summary = figures(
    ["online", `${count((each) => each.online)} of ${number(devices.length)}`],
    ["in trouble", count((each) => each.state === "failed" || each.problems.length)],
    ["messages spooled", number(sum(devices.map((each) => each.waiting)))],
  );
  return [
    card(fleet, broker, summary),
    h(
      "section.card",
      table(devices, COLUMNS, (each) => each.device),
    ),
  ];
}
