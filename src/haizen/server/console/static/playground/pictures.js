// Pictures: alone, under boxes, or before and after.

import { h } from "../dom.js";

const MOST_CAPTIONS = 20;
const MOST_MASK_PIXELS = 800;

/** Null if it is no picture that this browser reads. */
export async function pictureOf(blob, alt = "") {
  if (!(blob instanceof Blob)) return null;
  const picture = h("img", { src: URL.createObjectURL(blob), alt });
  try {
    await picture.decode();
    return picture;
  } catch {
    return null;
  } finally {
    URL.revokeObjectURL(picture.src);
  }
}

export const framed = (picture, ...over) =>
  h("figure.picture", { style: { "--aspect": picture.naturalWidth / picture.naturalHeight } }, picture, over);

/** Boxes are in pixels of the upright picture, and a browser turns it upright too. */
export function withBoxes(picture, found, toneOf) {
  const { naturalWidth, naturalHeight } = picture;
  const box = ({ label, box: [left, top, right, bottom] }) => {
    const [x, y] = [left / naturalWidth, top / naturalHeight];
    const shares = { left: x, top: y, width: right / naturalWidth - x, height: bottom / naturalHeight - y };
    const style = Object.fromEntries(Object.entries(shares).map(([side, share]) => [side, `${100 * share}%`]));
    const classes = [toneOf(label), y < 0.06 && "at-top", x > 0.75 && "at-right"].filter(Boolean).join(" ");
    return h(
      "div.box",
      { style, class: classes, title: label },
      found.length <= MOST_CAPTIONS && h("span.caption-of-box", label),
    );
  };
  return framed(picture, found.toReversed().map(box));
}

export function compared(before, after) {
  const move = () => figure.style.setProperty("--at", `${slider.value}%`);
  const slider = h("input", {
    type: "range",
    value: 50,
    "aria-label": "How much of the original to show",
    oninput: move,
  });
  before.classList.add("before");
  const figure = framed(after, before, h("span.divider"), h("span.side", "Before"), h("span.side", "After"), slider);
  figure.classList.add("compare");
  move();
  return figure;
}

/** Each mask is a PNG in base64, which is white where its class is. */
export async function withMasks(picture, found, toneOf) {
  async function layer({ label, mask }) {
    const source = await pictureOf(new Blob([Uint8Array.from(atob(mask.b64), (each) => each.charCodeAt(0))]));
    const scale = Math.min(1, MOST_MASK_PIXELS / Math.max(source.naturalWidth, source.naturalHeight));
    const [width, height] = [source.naturalWidth, source.naturalHeight].map((side) => Math.ceil(side * scale));
    const canvas = h("canvas.mask", { width, height, class: toneOf(label), "data-label": label });
    const context = canvas.getContext("2d");
    context.drawImage(source, 0, 0, width, height);
    // White becomes clear, so that the canvas's own background shows there, and black is blended away.
    const pixels = context.getImageData(0, 0, width, height);
    for (let i = 0; i < pixels.data.length; i += 4) pixels.data.set([0, 0, 0, 255 - pixels.data[i]], i);
    context.putImageData(pixels, 0, 0);
    return canvas;
  }
  return framed(picture, await Promise.all(found.map(layer)));
}
