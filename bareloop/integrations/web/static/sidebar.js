// The list of chats, which is a drawer on a narrow screen.

import * as api from "./api.js";
import { button, byId, h, setChildren } from "./dom.js";

const PAGE = 50;

export class Sidebar {
  #items = new Map(); // By chat id.
  #wanted = PAGE;
  #loads = 0;
  #current;
  #on;

  /** `on.remove(id)` deletes a chat, and `on.rename(id, title)` renames it. */
  constructor(on) {
    this.#on = on;
    byId("search").addEventListener("input", () => {
      this.#wanted = PAGE;
      this.load();
    });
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

  select(id) {
    this.#current = id;
    for (const [each, item] of this.#items)
      item.firstChild.ariaCurrent = each === id ? "page" : null;
  }

  async load() {
    const load = ++this.#loads;
    const chats = [];
    const search = byId("search").value.trim();
    let next = "";
    try {
      do {
        const page = await api.list({ search, after: next });
        chats.push(...page.chats);
        next = page.next;
      } while (next && load === this.#loads && chats.length < this.#wanted);
    } catch (error) {
      if (error instanceof api.Failure) return; // The open chat fails alike, and says why.
      throw error;
    }
    if (load !== this.#loads) return;
    this.#items = new Map(chats.map((chat) => [chat.id, this.#item(chat)]));
    setChildren(byId("chats"), [...this.#items.values()]);
    byId("older").hidden = !next;
    byId("unfound").hidden = !search || chats.length > 0;
    this.select(this.#current);
  }

  #item({ id, title, waiting }) {
    title ||= "Untitled";
    const known = this.#items.get(id);
    const item = known?.firstChild.textContent === title ? known : this.#newItem(id, title);
    item.querySelector(".waits").hidden = !waiting;
    return item;
  }

  #newItem(id, title) {
    const remove = () =>
      confirm(`Delete “${title}”? This cannot be undone.`) && this.#on.remove(id);
    const rename = () => {
      const name = prompt("Rename this chat", title)?.trim();
      if (name) this.#on.rename(id, name);
    };
    return h(
      "li",
      {},
      h("a", { href: `#${encodeURIComponent(id)}`, title, dir: "auto" }, title),
      h("span", { class: "waits" }, "Waiting"),
      button("Rename", rename, { class: "quiet", "aria-label": `Rename ${title}` }),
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
