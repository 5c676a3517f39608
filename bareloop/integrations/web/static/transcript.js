// The messages on screen. The view stays at their end, unless the reader has scrolled up.

import { byId, setChildren } from "./dom.js";
import { TurnView } from "./messages.js";

export class Transcript {
  #scroller = byId("scroller");
  #views = new Map();
  #following = true;
  #top = 0;
  #on;

  /** `on` has `edit`, `regenerate` and `answer`, for the buttons in messages. */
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

  /** Draws the turns that are new or changed, and the one that is live. */
  show({ turns, queued, live }) {
    this.#notePlace();
    const views = new Map();
    for (const turn of [...(turns ?? []), ...queued]) {
      const view = this.#views.get(turn.id) ?? new TurnView(this.#on);
      const isLive = turn.status === "running" && turn.id === live?.turn;
      if (view.turn !== turn || isLive) view.show(turn, isLive ? live : null);
      views.set(turn.id, view);
    }
    this.#views = views;
    const nodes = [...views.values()].flatMap((view) => view.nodes);
    setChildren(byId("messages"), nodes);
    byId("earlier").hidden = !turns?.[0]?.number;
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
