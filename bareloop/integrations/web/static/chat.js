// One conversation, kept the same as the server's. It draws nothing.
//
// All that is stored comes from the server's view, which is asked for after every action, whenever
// the live stream says that it has changed, and at intervals. The page never works out the state of
// a turn or a call. The live stream adds only what is not stored: drafts, progress and notices.

import * as api from "./api.js";
import * as tabs from "./tabs.js";

const GLIMPSE_MS = 400; // How long a tab that may not hold a stream reads one.
const STARTING_POLL_MS = 30;
const BUSY_POLL_MS = 1000;
const IDLE_POLL_MS = 2000;
const REATTACH_MS = 100;

const sleep = (ms) => new Promise((resolve) => setTimeout(resolve, ms));

export class Chat {
  turns = null; // Until they have loaded.
  queued = []; // The prompts that have not begun.
  title = "";
  version = "";
  live = null;
  stoppable; // The id of the turn that Stop would stop.
  #tag;
  #trouble = "";
  #stopsWaiting = 0;
  #sent = new Map(); // By turn id: its `kind`, and `onRefused` in case the server cannot take it.
  #mayBeSame = false;
  #asking = Promise.resolve();
  #loading = Promise.resolve();
  #nextLoad = null;
  #timer;
  #startPause = 0;
  #followed; // The id of the turn that runs, if the page is in view.
  #stream = null;
  #closed = false;
  #on;

  /**
   * `on.change()` follows every change, and `on.view(view)` each new view. `on.forbidden()` says
   * that the chat is not this user's.
   */
  constructor(id, on) {
    this.id = id;
    this.#on = on;
    this.refresh();
  }

  /** Why the page may be out of date. */
  get trouble() {
    const stop = this.#stopsWaiting ? "The answer will be stopped once the server is back." : "";
    return `${this.#trouble} ${stop}`.trim();
  }

  close() {
    this.#closed = true;
    clearTimeout(this.#timer);
    this.#stream?.abort();
  }

  /** Loads run one at a time, and all who ask meanwhile share the next. */
  refresh() {
    return (this.#nextLoad ??= this.#loading.then(() => {
      this.#nextLoad = null;
      return (this.#loading = this.#load());
    }));
  }

  async showEarlier() {
    const [first] = this.turns;
    const { turns } = await api.view(this.id, { before: first.number });
    if (this.turns[0]?.id === first.id) this.turns = [...turns, ...this.turns];
    this.#on.change();
  }

  /** Sends a prompt, or with `seen` replaces one. `onRefused(why)` may be called much later. */
  ask(body, onRefused) {
    const asked = this.#act(api.ask(this.id, body), { kind: "asked", onRefused });
    this.#asking = asked.catch(() => {});
    return asked;
  }

  answer(body, onRefused) {
    return this.#act(api.answer(this.id, body), { kind: "answered", onRefused });
  }

  /** Goes on until the server has heard it, even if another chat is opened meanwhile. */
  async stop() {
    await this.#asking; // So that Stop cannot overtake the prompt that it is meant for.
    const turn = this.stoppable;
    if (!turn) return;
    for (;;) {
      try {
        return await this.#act(api.stop(this.id, turn));
      } catch (error) {
        if (!error.passing) throw error;
      }
      this.#stopsWaiting++;
      this.#on.change();
      await sleep(BUSY_POLL_MS);
      this.#stopsWaiting--;
    }
  }

  async #act(request, sent) {
    try {
      const taken = await request;
      if (sent) this.#sent.set(taken.turn, sent);
      tabs.tellChanged(this.id);
      return taken;
    } finally {
      this.#mayBeSame = false;
      await this.refresh();
    }
  }

  async #load() {
    if (this.#closed) return;
    clearTimeout(this.#timer);
    const last = this.turns?.at(-1);
    // Only the last step of the last turn, and what follows it, can have changed.
    const steps = Math.max(0, last?.steps.length - 1);
    const fields = [
      ...Object.entries(last ? { number: last.number, turn: last.id, steps } : {}),
      ...(this.#mayBeSame ? [["tag", this.#tag]] : []),
      ...Array.from(this.#sent, ([turn, { kind }]) => [kind, turn]),
    ];
    this.#mayBeSame = true;
    try {
      const view = await api.view(this.id, fields);
      if (this.#closed) return;
      if (view) this.#take(view, steps);
      this.#trouble = "";
      this.#follow();
    } catch (error) {
      if (this.#closed) return;
      this.#mayBeSame = false;
      this.#trouble = error.passing ? `${error.message} Trying again…` : error.message;
      if (error.status === 401 || error.status === 403) this.#hide(error.status);
    }
    this.#on.change();
    if (document.hidden) return; // The page asks again when it is shown.
    this.#timer = setTimeout(() => this.refresh(), this.#pause());
  }

  /** A turn that is about to begin has no stream yet, so the page looks again soon at first. */
  #pause() {
    const isStarting = this.queued.some(({ id }) => id === this.stoppable);
    this.#startPause = isStarting ? 2 * this.#startPause || STARTING_POLL_MS : 0;
    return this.stoppable ? Math.min(this.#startPause || Infinity, BUSY_POLL_MS) : IDLE_POLL_MS;
  }

  #take(view, stepsKept) {
    const { turns, queued, title, version, stoppable } = view;
    if (view.continues) {
      const last = this.turns.at(-1);
      const steps = [...last.steps.slice(0, stepsKept), ...turns[0].steps];
      turns.splice(0, 1, ...this.turns.slice(0, -1), { ...turns[0], prompt: last.prompt, steps });
    }
    Object.assign(this, { turns, queued, title, version, stoppable });
    this.#tag = view.tag;
    this.#on.view(view);
    for (const [turn, refusal] of Object.entries(view.ended)) {
      // In a later task, since the sender may not yet have heard that it was taken.
      if (refusal) setTimeout(this.#sent.get(turn).onRefused, 0, refusal);
      this.#sent.delete(turn);
    }
  }

  #hide(status) {
    this.#stream?.abort();
    if (status === 403) this.#on.forbidden();
    Object.assign(this, { turns: null, queued: [], title: "", stoppable: undefined });
  }

  #follow() {
    const last = this.turns?.at(-1);
    const turn = last?.status === "running" && !document.hidden ? last.id : null;
    if (turn !== this.#followed) (turn ? tabs.joinQueue : tabs.leaveQueue)();
    this.#followed = turn;
    if (turn === (this.#stream?.turn ?? null)) return;
    this.#stream?.abort();
    this.#stream = turn && Object.assign(new AbortController(), { turn });
    if (turn) this.#read(this.#stream);
  }

  async #read(stream) {
    const timer = setInterval(() => tabs.mayStream() || stream.abort(), GLIMPSE_MS);
    const live = new Live(stream.turn);
    try {
      for await (const update of await api.live(this.id, stream.turn, stream.signal)) {
        if (stream.signal.aborted) break;
        (this.live = live).apply(update);
        if (update.changed) this.refresh();
        if (update.ended) setTimeout(() => this.refresh(), REATTACH_MS);
        this.#on.change();
      }
    } catch (error) {
      if (!(error instanceof api.Failure)) throw error; // The next load says what is wrong.
    } finally {
      clearInterval(timer);
      if (this.#stream === stream) this.#stream = null;
    }
  }
}

/** What a running turn has that is not stored. An agent is named by the id of its call. */
class Live {
  notice = "";
  progress = new Map(); // By the id of the call.
  #drafts = new Map(); // By the agent and the number of the reply.

  constructor(turn) {
    this.turn = turn;
  }

  /** The parts of a reply that is being written, if there is one. */
  draft(agent, reply) {
    return this.#drafts.get(`${agent} ${reply}`);
  }

  apply({ notice, progress, drafts }) {
    this.notice = notice;
    for (const entry of Object.entries(progress)) this.progress.set(...entry);
    for (const { agent, reply, part: at, discard, text, finished, last, ...fixed } of drafts) {
      const key = `${agent} ${reply}`;
      if (discard || !this.#drafts.has(key)) this.#drafts.set(key, []);
      if (discard) continue;
      const part = (this.#drafts.get(key)[at] ??= { ...fixed, finished: [], plain: [] });
      if (text !== undefined) part.plain.push(text);
      if (last === undefined) continue;
      Object.assign(part, { last, plain: [] });
      part.finished.push(finished);
    }
  }
}
