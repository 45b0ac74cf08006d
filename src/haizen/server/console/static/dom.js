// Build and update elements. A string only ever becomes a text node, never markup.

const HANDLERS = ["onclick", "onchange", "oninput", "onsubmit"];

export const h = (spec, ...parts) => build((tag) => document.createElement(tag), spec, parts);
export const svg = (spec, ...parts) =>
  build((tag) => document.createElementNS("http://www.w3.org/2000/svg", tag), spec, parts);

/** `spec` is "tag.class.class". The first part may be an object of attributes, handlers and `style`. */
function build(create, spec, parts) {
  const [tag, ...classes] = spec.split(".");
  const element = create(tag);
  const { style = {}, ...attributes } = parts[0]?.constructor === Object ? parts.shift() : {};
  for (const [name, value] of Object.entries(attributes)) {
    if (name.startsWith("on")) element[name] = value;
    else if (isShown(value)) element.setAttribute(name, value === true ? "" : value);
  }
  for (const [name, value] of Object.entries(style)) element.style.setProperty(name, value);
  if (classes.length) element.classList.add(...classes);
  element.append(...nodes(parts));
  return element;
}

const isShown = (part) => part !== null && part !== undefined && part !== false;
const nodes = (parts) =>
  parts
    .flat(Infinity)
    .filter((part) => isShown(part) && part !== "")
    .map((part) => (part instanceof Node ? part : new Text(part)));

export const fill = (parent, ...parts) => parent.replaceChildren(...nodes(parts));

/** Like `fill`, for a form that is built again: the focus goes to the control of the same name. */
export function refill(parent, ...parts) {
  const focused = parent.contains(document.activeElement) && document.activeElement;
  fill(parent, ...parts);
  const isTheSame = (each) => each.name === focused.name && each.type === focused.type;
  if (focused) [...parent.querySelectorAll("input, select, textarea, button")].find(isTheSame)?.focus();
}

/** Like `fill`, but it changes only what differs, so a refresh keeps the focus and the selection. */
export function patch(parent, ...parts) {
  const wanted = nodes(parts);
  wanted.forEach((node, position) => {
    const old = parent.childNodes[position];
    if (!old) parent.append(node);
    else if (old.nodeName !== node.nodeName || old.dataset?.key !== node.dataset?.key) old.replaceWith(node);
    else if (old instanceof Text) old.data === node.data || (old.data = node.data);
    else if (old !== node) patchElement(old, node);
  });
  while (parent.childNodes.length > wanted.length) parent.lastChild.remove();
}

function patchElement(old, node) {
  for (const name of old.getAttributeNames()) if (!node.hasAttribute(name)) old.removeAttribute(name);
  for (const { name, value } of node.attributes) {
    if (name !== "style" && old.getAttribute(name) !== value) old.setAttribute(name, value);
  }
  for (const name of node.style) old.style.setProperty(name, node.style.getPropertyValue(name));
  for (const name of HANDLERS) old[name] = node[name];
  patch(old, ...node.childNodes);
}

/** Returns a function that calls `work` only if its arguments differ from the last ones. */
export function onChange(work) {
  let last;
  return (...values) => {
    const mark = JSON.stringify(values);
    if (mark === last) return;
    last = mark;
    work(...values);
  };
}
