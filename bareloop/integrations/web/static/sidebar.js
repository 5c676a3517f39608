// The list of chats, which is a drawer on a narrow screen.

import * as api from "./api.js";
import { button, byId, h, setChildren, setText } from "./dom.js";

const PAGE = 50;

export class Sidebar {
  #items = new Map(); // By chat id.
  #wanted = PAGE;
  #loads = 0;
  #current;
  #remove;

  /** `remove(id)` deletes a chat. */
  constructor(remove) {
    this.#remove = remove;
    byId("older").addEventListener("click", () => {
      this.#wanted = this.#items.size + PAGE;
      this.load();
    });
    byId("menu").addEventListener("click", () => this.#slide(true));
    byId("shade").addEventListener("click", () => this.#slide(false));
    byId("sidebar").addEventListener(
      "click",
      ({ target }) => target.closest("a, #new") && this.#slide(false),
    );
    byId("sidebar").addEventListener("keydown", (event) => {
      if (event.key !== "Escape" || !byId("main").inert) return;
      event.stopPropagation();
      this.#slide(false);
    });
    matchMedia("(max-width: 48rem)").addEventListener("change", () => this.#slide(false));
  }

  has(id) {
    return this.#items.has(id);
  }

  select(id) {
    this.#current = id;
    let title;
    for (const [each, { firstChild: anchor }] of this.#items) {
      anchor.ariaCurrent = each === id ? "page" : null;
      if (each === id) title = anchor.textContent;
    }
    setText(byId("title"), title ?? "");
    document.title = title ? `${title} · bareloop` : "bareloop";
  }

  async load() {
    const load = ++this.#loads;
    const chats = [];
    let next = null;
    try {
      do {
        const page = await api.list(next);
        chats.push(...page.chats);
        next = page.next;
      } while (next && chats.length < this.#wanted);
    } catch (error) {
      if (error instanceof api.Failure) return; // The open chat fails alike, and says why.
      throw error;
    }
    if (load !== this.#loads) return;
    this.#items = new Map(chats.map((chat) => [chat.id, this.#item(chat)]));
    setChildren(byId("chats"), [...this.#items.values()]);
    byId("older").hidden = !next;
    this.select(this.#current);
  }

  #item({ id, title }) {
    title ||= "Untitled";
    const known = this.#items.get(id);
    if (known?.firstChild.textContent === title) return known;
    const remove = () => confirm(`Delete “${title}”? This cannot be undone.`) && this.#remove(id);
    const anchor = h("a", { href: `#${encodeURIComponent(id)}`, title, dir: "auto" }, title);
    return h(
      "li",
      {},
      anchor,
      button("Delete", remove, { class: "quiet", "aria-label": `Delete ${title}` }),
    );
  }

  #slide(open) {
    if (byId("main").inert === open) return;
    document.body.classList.toggle("menu", open);
    byId("main").inert = open;
    byId("menu").ariaExpanded = open;
    byId(open ? "new" : "menu").focus();
  }
}
