// Add a version to an endpoint, and follow its log while it is compiled.

import { endpointPath } from "../api.js";
import { fill, h } from "../dom.js";
import { isJson } from "../format.js";
import { changed, endpoints } from "../live.js";
import { choice, field, form, input, link, numberInput, submit, toast } from "../parts.js";
import { deployNotice, deploysOf } from "./deploys.js";
import { followedLog } from "./logs.js";

const NUMBERS = [
  "weight",
  "shadow",
  "rollback_on_errors",
  "rollback_on_disagreement",
  "min_agreement",
  "min_workers",
  "max_workers",
];
const TEXTS = ["source", "samples", "alias"];

const share = (name, value) => numberInput({ name, value, min: 0, max: 100, required: true });
const PLACINGS = {
  "All traffic": () => h("p.hint", "The present version answers until the new one is warm."),
  "A share": () => field("Its share, %", share("weight", 10), "The others keep the rest."),
  Shadow: () => field("Requests copied, %", share("shadow", 10), "Its answers are compared, and never sent."),
};

export function deployView(name) {
  const [placing, steps, progress] = [h("div", PLACINGS["All traffic"]()), h("div"), h("div")];
  let [log, deploying] = [null, null];

  async function deploy(values) {
    const [name, settings] = [values.name.trim(), settingsIn(values)];
    const lines = followedLog(name);
    await lines.skipWhatIsThere();
    [log, deploying] = [lines, name];
    fill(progress, log.node);
    try {
      const { deployed } = await changed("POST", `${endpointPath(name)}/versions`, settings);
      toast(`v${deployed} of ${name} is deployed.`);
      if (node.isConnected) location.hash = link(name, deployed > 1 ? "traffic" : "playground");
    } finally {
      await log.update();
      if (!log.node.childElementCount) fill(progress);
      [log, deploying] = [null, null];
      fill(steps);
    }
  }

  const entry = form(
    deploy,
    field(
      "Endpoint",
      input({ name: "name", value: name, required: true, list: "endpoints", placeholder: "photos" }),
      "A new name, or one to add a version to.",
    ),
    h(
      "datalist",
      { id: "endpoints" },
      endpoints().map((each) => h("option", { value: each.name })),
    ),
    field(
      "Source",
      input({ name: "source", required: true, placeholder: "hf:timm/resnet50.a1_in1k" }),
      "A path on the server, hf:, s3://, gs:// or https://.",
    ),
    h(
      "div.field",
      h("span.title", "It gets"),
      choice("It gets", Object.keys(PLACINGS), (title) => fill(placing, PLACINGS[title]())),
    ),
    placing,
    h("details", h("summary", "More settings"), moreSettings()),
    h("div.actions", submit("Deploy")),
  );
  const node = h("section.card.narrow", entry, steps, progress);
  function update() {
    if (deploying) fill(steps, deploysOf(deploying).filter((each) => !each.error).map(deployNotice));
    log?.update();
  }
  return { node, update };
}

const moreSettings = () =>
  h(
    "div.fields",
    field("Samples", input({ name: "samples" }), "A path. With them, int8 is tried."),
    field("Least agreement", numberInput({ name: "min_agreement", min: 0.01, max: 1, placeholder: "0.97" })),
    h("label.check.wide", h("input", { type: "checkbox", name: "optimize" }), "Learn int8 from live traffic"),
    field("Roll back above errors, %", numberInput({ name: "rollback_on_errors", min: 0, max: 100 })),
    field("Or above disagreement, %", numberInput({ name: "rollback_on_disagreement", min: 0, max: 100 })),
    field("Fewest workers", numberInput({ name: "min_workers", min: 0, step: 1 })),
    field("Most workers", numberInput({ name: "max_workers", min: 1, step: 1 })),
    field("Alias", input({ name: "alias" }), "A name for this version."),
    h(
      "div.wide",
      field(
        "Other settings",
        h("textarea.code", { name: "others", rows: 2, placeholder: '{"task": "image-to-image"}' }),
        "As in haizen.yaml, in JSON.",
      ),
    ),
  );

function settingsIn(values) {
  const others = values.others.trim() || "{}";
  if (!others.startsWith("{") || !isJson(others)) throw new Error("the other settings must be a JSON object");
  const given = (names, read) =>
    names.filter((name) => values[name]?.trim()).map((name) => [name, read(values[name].trim())]);
  const named = [...given(TEXTS, String), ...given(NUMBERS, Number), ...given(["optimize"], Boolean)];
  return { ...JSON.parse(others), ...Object.fromEntries(named) };
}
