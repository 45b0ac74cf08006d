// The compile report: what was tried, and why one build won.

import { getModel } from "../api.js";
import { shareBar } from "../charts/bars.js";
import { scatter } from "../charts/scatter.js";
import { fill, h, onChange, refill } from "../dom.js";
import { counted, duration, NOTHING, number, percent, sentence } from "../format.js";
import { endpoint, oneAtATime } from "../live.js";
import { badge, card, column, empty, select, table } from "../parts.js";

const VERDICTS = { chosen: "chosen", passed: "lost", failed: "failed", skipped: "not tried" };
const TONES = { chosen: "good", passed: "first", failed: "bad" };

export function reportView(name) {
  const [picker, reports] = [h("div.actions"), h("div.stack")];
  let wanted = null;
  const drawPicker = onChange((versions, shown) => {
    const onchange = ({ target }) => ((wanted = target.value), read());
    const control = select({ name: "version", "aria-label": "Version", class: "weight", onchange }, versions, shown);
    refill(picker, versions.length > 1 && control);
  });
  const draw = onChange((model, refusal) => {
    if (refusal) fill(reports, h("section.card", empty("There is no report yet", h("p", sentence(refusal)))));
    else fill(reports, model.reports.length ? model.reports.map(reportCard) : notCompiled(model.build));
  });
  const read = oneAtATime(async () => {
    const { versions, version: usual } = endpoint(name);
    const shown = versions.some((each) => each.version === wanted) ? wanted : usual;
    drawPicker(
      versions.map((each) => [each.version, `v${each.number}`]),
      shown,
    );
    await getModel(name, shown).then(draw, (refusal) => draw(null, refusal.message));
  });
  return { node: h("div.stack", picker, reports), update: read };
}

const notCompiled = (build) =>
  h(
    "section.card",
    empty(
      "Nothing was compiled",
      h("p", `It runs as it is (${build}). If it calls a PyTorch module, a report appears after its first requests.`),
    ),
  );

const nameOf = ({ engine, variant, precision }) => `${engine}${variant ? `-${variant}` : ""} ${precision}`;
/** A build that failed although nothing is broken is only ruled out, so that a real fault stands out. */
const outcomeOf = ({ outcome, is_harmless }) => (is_harmless ? "ruled out" : outcome);
const holds = ({ outcome }) => outcome === "chosen" || outcome === "passed";
const isExact = ({ precision }) => precision.startsWith("float") || precision === "reference";

/** A float build that was judged on no samples passed by giving the reference's numbers. */
const agreementOf = (each) => (each.judged ? each.agreed / each.judged : holds(each) && isExact(each) ? 1 : null);

function reportCard({ subject, state, agreement, min_agreement, machine, candidates, notes }) {
  const winner = candidates.find((each) => each.outcome === "chosen");
  const points = candidates
    .filter((each) => agreementOf(each) !== null)
    .map((each) => ({
      name: nameOf(each),
      tone: TONES[outcomeOf(each)],
      agreement: agreementOf(each),
      speed: each.per_second,
    }));
  const reduced = candidates.filter((each) => each.moves);
  const isJudged = candidates.some((each) => each.judged);
  const footnotes = [isJudged && agreement && `Agreement with the reference means: ${agreement}.`, ...notes].filter(
    Boolean,
  );
  return card(
    subject || "The model",
    machine && `Timed on ${machine.cpu}, ${counted(machine.cores, "core")}`,
    winner && h("div", h("p.verdict", `${nameOf(winner)} won`), h("p.faint", whyItWon(winner, candidates))),
    state && h("p.notice", sentence(`${subject || "the model"} ${state}`)),
    points.some((each) => each.speed) && scatter(points, isJudged ? min_agreement : null),
    candidates.length > 0 && table(candidates, columns(candidates), nameOf),
    reduced.length > 0 && table(reduced, reducedColumns(reduced[0].moves), nameOf),
    footnotes.length > 0 &&
      h(
        "ul.notes",
        footnotes.map((each) => h("li", each)),
      ),
  );
}

function whyItWon(winner, candidates) {
  const rivals = candidates.filter((each) => each !== winner && holds(each) && each.per_second);
  const [next] = rivals.toSorted((a, b) => b.per_second - a.per_second);
  const gain = winner.per_second / next?.per_second;
  const agreed = `${number(winner.agreed)} of ${number(winner.judged)}`;
  const sentences = [
    gain > 1 && `It is ${winner.reason}, at ${gain.toFixed(2)}× the rate of ${nameOf(next)}.`,
    !next && sentence(winner.reason),
    winner.judged && `It agreed with the reference on ${agreed} inputs that no build was tuned on.`,
    winner.guard?.margin > 0 && `It runs close calls again in float32: ${percent(winner.guard.share)} of those inputs.`,
    !winner.judged && isExact(winner) && "It gives the reference's numbers.",
    gain <= 1 && `Its closest rival, ${nameOf(next)}, is ${next.reason}.`,
  ];
  return sentences.filter(Boolean).join(" ");
}

/** How often each reduced build runs an input again, and how far its answers move. */
function reducedColumns({ of, rarest_one_in }) {
  const again = ({ guard }) => (guard?.margin ? percent(guard.share) : "none");
  const move = (field) => (each) => each.moves[field].toPrecision(2);
  return [
    column("Reduced build", nameOf, "lead"),
    column("Run again", again, "amount"),
    column(of === "scores" ? "Scores move by" : "Relative error", move("typical"), "amount"),
    column("One in 10", move("one_in_ten"), "amount"),
    column(`One in ${rarest_one_in}`, move("rarest"), "amount"),
  ];
}

function columns(candidates) {
  const fastest = Math.max(...candidates.map((each) => each.per_second ?? 0));
  const speed = (each) => shareBar(each.per_second / fastest, number(each.per_second), TONES[each.outcome]);
  const agreement = (each) =>
    each.judged
      ? `${percent(agreementOf(each))} of ${number(each.judged)}`
      : agreementOf(each)
        ? "same numbers"
        : NOTHING;
  return [
    column("Build", nameOf, "lead"),
    column("Inputs a second", (each) => (each.per_second ? speed(each) : NOTHING)),
    column("Latency", (each) => duration((each.latency_ms ?? NaN) / 1000), "amount"),
    column("Agreement", agreement, "amount"),
    column("Verdict", (each) => badge(outcomeOf(each), VERDICTS[outcomeOf(each)])),
    column("Why", (each) => each.reason, "long"),
  ];
}
