// A place to drop, paste or choose a file. It sends a "file" event up when it gets one.

import { fill, h } from "../dom.js";
import { bytes } from "../format.js";
import { pictureOf } from "./pictures.js";

const KINDS = {
  photo: { noun: "a photo", accept: "image/*", standIn: "photo.jpg", type: "image/jpeg" },
  table: { noun: "a CSV file", standIn: "rows.csv", type: "text/csv" },
  array: { noun: "a .npy or .npz file", standIn: "input.npy" },
  file: { noun: "a file", standIn: "input.bin" },
};

export function dropZone(kind, { name = "file", hint, isRequired = true } = {}) {
  const { noun, accept, standIn, type } = KINDS[kind];
  let file = null;
  const shown = h(
    "div.shown",
    h("strong", `Drop ${noun} here`),
    h("small", "or paste it, or click to choose"),
    hint && h("small", hint),
  );
  const picker = h("input", { type: "file", name, accept, title: "", "aria-label": `${name}: choose ${noun}` });
  const node = h("div.drop", shown, picker);

  async function take(chosen) {
    if (!chosen) return;
    file = chosen;
    picker.value = ""; // So that the same file can be chosen again.
    node.dispatchEvent(new Event("file", { bubbles: true }));
    const picture = await pictureOf(chosen);
    if (file !== chosen) return;
    fill(shown, picture, h("strong", chosen.name), h("small", `${bytes(chosen.size)} · drop or choose another`));
  }

  picker.onchange = () => take(picker.files[0]);
  node.ondragenter = () => node.classList.add("over");
  node.ondragleave = () => node.classList.remove("over");
  node.ondrop = (event) => {
    event.preventDefault();
    node.classList.remove("over");
    take(event.dataTransfer.files[0]);
  };

  function given(isDraft) {
    if (file || !isRequired) return file;
    if (isDraft) return new File([], standIn, { type });
    throw new Error(`choose ${noun} first`);
  }

  return { node, take, file: given };
}
