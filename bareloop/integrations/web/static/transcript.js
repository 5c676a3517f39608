// The messages on screen. The view stays at their end, unless the reader has scrolled up.

import { byId, setChildren } from "./dom.js";
import { AnswerView, PromptView } from "./messages.js";

export class Transcript {
  #scroller = byId("scroller");
  #views = new Map();
  #following = true;
  #top = 0;
  #on;

  /** `on` has `edit`, `regenerate` and `decide`, for the buttons in messages. */
  constructor(on) {
    this.#on = on;
    const resized = new ResizeObserver(() => this.#keepPlace());
    resized.observe(this.#scroller);
    resized.observe(byId("messages"));
    this.#scroller.addEventListener("scroll", () => this.#notePlace());
    byId("latest").addEventListener("click", () => {
      this.follow();
      this.#scroller.focus();
    });
  }

  /** Draws the messages that are new, and those in the set `changed`. */
  show(messages, changed) {
    this.#notePlace();
    const views = new Map();
    for (const message of messages) {
      const key = `${message.role} ${message.id}`;
      const view =
        this.#views.get(key) ?? new (message.role === "user" ? PromptView : AnswerView)(this.#on);
      if (view.message !== message || changed.has(message)) view.show(message);
      views.set(key, view);
    }
    this.#views = views;
    setChildren(
      byId("messages"),
      Array.from(views.values(), (view) => view.node),
    );
    this.#keepPlace();
  }

  follow() {
    this.#following = true;
    this.#keepPlace();
  }

  #keepPlace() {
    if (this.#following) this.#scroller.scrollTop = this.#scroller.scrollHeight;
    this.#top = this.#scroller.scrollTop;
    byId("latest").hidden = this.#following;
  }

  #notePlace() {
    const { scrollTop, scrollHeight, clientHeight } = this.#scroller;
    if (scrollHeight - scrollTop - clientHeight < 4) this.#following = true;
    else if (scrollTop < this.#top) this.#following = false;
    this.#top = scrollTop;
    byId("latest").hidden = this.#following;
  }
}
