// How a shadow's answers and speed compare with those that clients get.

import { endpointPath } from "../api.js";
import { bars, legend, stacked } from "../charts/bars.js";
import { h } from "../dom.js";
import { counted, duration, number, percent } from "../format.js";
import { changed } from "../live.js";
import { button, card, confirmed } from "../parts.js";

const VERDICTS = { agreed: "good", disagreed: "busy", failed: "bad", skipped: "plain" };

export function shadowCard(name, shadow) {
  const title = `v${shadow.version}`;
  const retraffic = (body) => () => changed("POST", `${endpointPath(name)}/traffic`, body);
  const promote = () =>
    confirmed(
      `Promote ${title}?`,
      "It gets all the traffic, and the others stop.",
      "Promote",
      retraffic({ weights: { [shadow.version]: 100 } }),
      "primary",
    );
  const stop = () =>
    confirmed(`Stop copying to ${title}?`, "The counts are forgotten.", "Stop", retraffic({ shadow: {} }));
  return card(
    `Shadow: ${title} gets a copy of ${number(shadow.percent)}% of the requests`,
    [button("Promote", promote), button("Stop copying", stop)],
    shadow.compared ? comparison(shadow, title) : h("p.faint", "No copy has been compared yet."),
  );
}

function comparison(shadow, title) {
  const parts = Object.entries(VERDICTS).map(([title, tone]) => ({
    title,
    tone,
    amount: shadow[title],
    text: number(shadow[title]),
  }));
  const slowest = Math.max(shadow.live_median_ms, shadow.median_ms);
  const latency = (title, ms, tone) => ({ title, tone, share: ms / slowest, text: duration(ms / 1000) });
  const latencies = [latency("live", shadow.live_median_ms, "first"), latency(title, shadow.median_ms, "second")];
  return [
    h("p.verdict", `It agrees on ${percent(shadow.agreement)} of ${counted(shadow.compared, "request")}`),
    h(
      "div.pair",
      h("div.stack", stacked(parts), legend(parts)),
      slowest > 0 &&
        h("div.stack", bars(latencies), h("small", "Median latency on the same requests, without the queue")),
    ),
    shadow.last_difference && h("p.faint", "The last difference: ", h("code", shadow.last_difference)),
  ];
}
