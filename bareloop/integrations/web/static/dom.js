// Making elements. Strings become text nodes. Only `setHtml` parses any, and it is given only the
// server's rendering of Markdown.

export const byId = (id) => document.getElementById(id);

/** An element. `on...` attributes are listeners; null and false attributes or children vanish. */
export function h(tag, attributes = {}, ...children) {
  const element = document.createElement(tag);
  for (const [name, value] of Object.entries(attributes)) {
    if (typeof value === "function") element.addEventListener(name.slice(2), value);
    else if (value != null && value !== false)
      element.setAttribute(name, value === true ? "" : value);
  }
  for (const child of children.flat()) if (child) element.append(child);
  return element;
}

export function button(label, onclick, attributes = {}) {
  return h("button", { type: "button", onclick, ...attributes }, label);
}

/** A link that opens in a new tab, or null unless the address is http, https or mailto. */
export function link(address, children) {
  if (!/^(https?:\/\/|mailto:)/i.test(address) || !URL.canParse(address)) return null;
  const { href } = new URL(address);
  return h("a", { href, title: href, target: "_blank", rel: "noopener noreferrer" }, children);
}

/** Say something through a screen reader. */
export function announce(text) {
  if (document.ariaNotify) return document.ariaNotify(text);
  // Once read out, it must go, or a search of the page would find the words twice.
  const said = byId("spoken").appendChild(h("p", {}, text));
  setTimeout(() => said.remove(), 3000);
}

export const copyButton = (label, getText) =>
  button("Copy", ({ target }) => copy(target, getText()), { class: "quiet", "aria-label": label });

/** Copies the text, and has the button say so. */
export async function copy(element, text) {
  try {
    await navigator.clipboard.writeText(text);
  } catch {
    // A page on plain HTTP has no clipboard object, unless it is on localhost.
    const fill = (event) => {
      event.clipboardData.setData("text/plain", text);
      event.preventDefault();
    };
    document.addEventListener("copy", fill, { once: true });
    document.execCommand("copy");
  }
  announce((element.textContent = "Copied"));
  setTimeout(() => (element.textContent = "Copy"), 1500);
}

export const timeOf = (iso) =>
  new Date(iso).toLocaleString([], { dateStyle: "medium", timeStyle: "short" });

export const hasKeyboard = () => !matchMedia("(pointer: coarse)").matches;

/** Enter submits a textarea's form, unless it ends an input method's word or is a phone's. */
export function submitOnEnter(event) {
  const composing = event.isComposing || event.keyCode === 229;
  if (event.key !== "Enter" || event.shiftKey || composing || !hasKeyboard()) return;
  event.preventDefault();
  event.target.form.requestSubmit();
}

/** Makes `nodes` the children of `parent`, and leaves those in place alone, with their focus. */
export function setChildren(parent, nodes) {
  const wanted = new Set(nodes);
  for (const child of [...parent.childNodes]) if (!wanted.has(child)) child.remove();
  let next = parent.firstChild;
  for (const node of nodes) {
    if (node === next) next = next.nextSibling;
    else parent.insertBefore(node, next);
  }
}

/** Setting the same text again would drop a selection, and make a screen reader repeat it. */
export function setText(element, text) {
  if (element.textContent !== text) element.textContent = text;
}

/**
 * Replaces the elements that follow `after`, or all, with those of `html`. Those that are the same
 * stay, with any selection in them. Gives the last of the new ones, or else `after`.
 */
export function setHtml(parent, html, after = null) {
  const template = document.createElement("template");
  template.innerHTML = html;
  const next = () => (after ? after.nextElementSibling : parent.firstElementChild);
  for (const element of [...template.content.children]) {
    const old = next();
    if (!old) parent.append(element);
    else if (!old.isEqualNode(element)) old.replaceWith(element);
    after = next();
  }
  while (next()) next().remove();
  return after;
}
