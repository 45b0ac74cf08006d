// Batch jobs: follow, start, cancel, resume and delete them.

import { change, get } from "../api.js";
import { shareBar } from "../charts/bars.js";
import { h, patch } from "../dom.js";
import { moment, number } from "../format.js";
import { endpoints, oneAtATime } from "../live.js";
import {
  badge,
  button,
  card,
  column,
  confirmed,
  empty,
  field,
  form,
  input,
  problem,
  remark,
  select,
  submit,
  table,
  toast,
  toneOf,
} from "../parts.js";

export function jobsView() {
  const list = h("section.card");
  const read = oneAtATime(async () => {
    try {
      const { jobs } = await get("api/v1/jobs");
      const none = empty(
        "No jobs yet",
        h("p", "A job answers a folder, a table or a video, and yields to live requests."),
      );
      patch(
        list,
        jobs.length
          ? table(
              jobs.toSorted((a, b) => b.created - a.created),
              columns(act),
              (each) => each.id,
            )
          : none,
      );
    } catch (refusal) {
      patch(list, problem(refusal.message));
    }
  });
  const act = (method, path, body) => change(method, path, body).then(read);
  return { node: h("div.stack", list, endpoints().length > 0 && newJob(act)), update: read };
}

const columns = (act) => [
  column("Job", (job) => [job.name, remark(job.id)], "lead"),
  column("State", (job) => badge(job.state)),
  column("Records", progress),
  column(
    "From and to",
    (job) => [h("code", job.input), remark(h("code", `→ ${job.output}`)), remark(job.error, "bad")],
    "long",
  ),
  column("Created", (job) => moment(job.created), "amount"),
  column("", (job) => actions(job, act), "buttons"),
];

function progress({ state, done, failed, total }) {
  const share = state === "succeeded" ? 1 : done / total;
  const text = total ? `${number(done)} of ${number(total)}` : number(done);
  return [shareBar(share, text, toneOf(state)), failed > 0 && remark(`${number(failed)} failed`, "bad")];
}

function actions({ id, state }, act) {
  const isOver = state !== "queued" && state !== "running";
  const cancel = () =>
    confirmed("Cancel the job?", "What it has written stays, and it can resume.", "Cancel the job", () =>
      act("POST", `jobs/${id}/cancel`),
    );
  const resume = () => act("POST", `jobs/${id}/resume`).catch((refusal) => toast(refusal.message));
  const remove = () => confirmed("Delete the job?", "Its output stays.", "Delete", () => act("DELETE", `jobs/${id}`));
  return h(
    "div.actions",
    !isOver && button("Cancel", cancel),
    isOver && state !== "succeeded" && button("Resume", resume),
    isOver && button("Delete", remove, { class: "danger" }),
  );
}

function newJob(act) {
  async function start({ endpoint, from, to, overwrite }) {
    await act("POST", "jobs", { endpoint, input: from.trim(), output: to.trim(), overwrite: Boolean(overwrite) });
    toast("The job is queued.");
  }
  return card(
    "Start a job",
    "Paths are the server's, or s3:// or gs://",
    form(
      start,
      h(
        "div.fields.few",
        field(
          "Endpoint",
          select(
            { name: "endpoint" },
            endpoints().map(({ name }) => [name, name]),
          ),
        ),
        field("Input", input({ name: "from", required: true, placeholder: "photos/" })),
        field("Output", input({ name: "to", required: true, placeholder: "labels.jsonl" })),
      ),
      h("label.check", h("input", { type: "checkbox", name: "overwrite" }), "Start afresh if the output exists"),
      h("div.actions", submit("Start")),
    ),
  );
}
