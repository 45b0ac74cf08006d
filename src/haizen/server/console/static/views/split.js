// The form that shares an endpoint's traffic among its versions.

import { endpointPath } from "../api.js";
import { SERIES_TONES, stacked } from "../charts/bars.js";
import { h, patch } from "../dom.js";
import { number, sum } from "../format.js";
import { changed } from "../live.js";
import { card, field, form, input, numberInput, select, submit, toast } from "../parts.js";

/** A version whose weight is null has no part in the split. */
export function splitCard(name, { versions, sticky, shadow }) {
  const [preview, total] = [h("div"), h("span.faint")];
  const shares = versions.map(({ version, weight }, position) => ({
    version,
    tone: SERIES_TONES[position % SERIES_TONES.length],
    control: numberInput({
      name: `weight-${version}`,
      min: 0,
      max: 100,
      value: weight,
      placeholder: "none",
      oninput: draw,
    }),
  }));
  const given = () => shares.filter((each) => each.control.value !== "");

  function draw() {
    const parts = given().map(({ version, tone, control }) => ({
      title: `v${version}`,
      tone,
      amount: control.valueAsNumber,
    }));
    const whole = sum(parts.map((each) => each.amount));
    patch(preview, stacked([...parts, { title: "not shared out", amount: 100 - whole, tone: "plain" }]));
    patch(total, Math.abs(whole - 100) > 0.011 && `The weights add up to ${number(whole)}, and must add up to 100.`);
  }

  async function apply(values) {
    await changed("POST", `${endpointPath(name)}/traffic`, {
      weights: Object.fromEntries(given().map(({ version, control }) => [version, control.valueAsNumber])),
      sticky: values.sticky.trim(),
      shadow: values.shadow ? { [values.shadow]: Number(values.copied) } : {},
    });
    toast("The traffic is changed.");
  }

  const weight = ({ version, tone, control }) =>
    h("div.weight", field(h("span.check", h("span.swatch", { class: tone }), `v${version}, %`), control));
  const shadows = [["", "None"], ...versions.map(({ version }) => [String(version), `v${version}`])];
  draw();
  return card(
    "Split",
    "A version at 0 stays warm. One with no weight stops.",
    form(
      apply,
      preview,
      h("div.actions", shares.map(weight)),
      h(
        "div.fields",
        field(
          "Shadow",
          select({ name: "shadow" }, shadows, String(shadow?.version ?? "")),
          "It gets copies, to compare.",
        ),
        field(
          "Requests copied, %",
          numberInput({ name: "copied", min: 0.01, max: 100, value: shadow?.percent ?? 10, required: true }),
        ),
        field(
          "Sticky header",
          input({ name: "sticky", value: sticky, placeholder: "none" }),
          "Each value stays on one version.",
        ),
      ),
      h("div.actions", submit("Apply"), total),
    ),
  );
}
