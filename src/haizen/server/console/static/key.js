// Ask for a key, and say how to get one.

import { get, key } from "./api.js";
import { h } from "./dom.js";
import { live, refresh } from "./live.js";
import { button, command, dialog, field, form, input, submit, toast } from "./parts.js";

/** A server with open predictions ignores a wrong key, so there it is tried on /api/v1. */
async function use(secret, mustManage) {
  if (!/^[ -~]+$/.test(secret)) throw new Error("a key has only plain ASCII characters");
  const isOpen = live.state?.needs_key === false;
  try {
    await get(mustManage || isOpen ? "api/v1/endpoints" : "console/state", { secret });
  } catch (refusal) {
    const isUnknown = refusal.status === 401 && refusal.message.includes("Bearer");
    throw isUnknown ? new Error("the server does not know this key") : refusal;
  }
  key.set(secret);
  await refresh();
}

const keyField = () =>
  field("Key", input({ type: "password", name: "key", required: true }), "Only this tab keeps it.");

const howToGetOne = () =>
  h(
    "div.stack.help",
    h("p", "To get a key that manages, run this on the server's machine. From then on, predictions need a key too."),
    command("haizen keys create console --manage"),
    h("p", "Or start the server with a key of your own, which leaves predictions as they are."),
    command("export HAIZEN_API_KEY=$(openssl rand -hex 32)\necho $HAIZEN_API_KEY && haizen serve"),
    h("p", "Under haizen torchserve, use the management key in key_file.json."),
  );

/** In place of a view that needs more than the present key allows. */
export function locked(title, mustManage) {
  const entry = form((values) => use(values.key.trim(), mustManage), keyField(), h("div.actions", submit("Unlock")));
  return { node: h("section.card.locked.stack", h("h2", title), entry, howToGetOne()) };
}

export function askForKey() {
  dialog(key.get() ? "Change the key" : "Use a key", (close) => {
    async function forget() {
      key.set(null);
      live.history.clear();
      close();
      await refresh();
      toast("The key is forgotten.");
    }
    const actions = [key.get() && button("Forget the key", forget), button("Cancel", close), submit("Unlock")];
    const entry = form(({ key }) => use(key.trim(), false).then(close), keyField(), h("div.actions.end", actions));
    return [entry, howToGetOne()];
  });
}
