// One conversation, kept the same as the server's. It draws nothing.
//
// The server's journal is the truth: a stream only shows a turn sooner, and the messages are
// loaded again whenever one ends, however it ends.

import * as api from "./api.js";
import { apply, isLive } from "./chunks.js";
import * as tabs from "./tabs.js";

const GLIMPSE_MS = 400; // How long a tab that may not hold a stream reads one.
const POLL_MS = 1000;
const MAX_BACKOFF_MS = 4000;

const sleep = (ms) => new Promise((resolve) => setTimeout(resolve, ms));
const running = (message) => message.metadata?.status === "running";
const blankAnswer = (id) => ({ id, role: "assistant", metadata: { status: "running" }, parts: [] });

export class Chat {
  messages = null; // Until they have loaded.
  trouble = ""; // Why the messages may be out of date.
  #on;
  #follower = new AbortController();
  #actions = Promise.resolve();
  #closed = false;

  /**
   * `on.change(message)` follows every change, and names the message if it changed in place.
   * `on.replay()` says that the running answer is about to be rebuilt. `on.turn()` says that a turn
   * has begun or ended, and `on.unsent(prompt, why)` that the server took a prompt but lost it.
   */
  constructor(id, on) {
    this.id = id;
    this.#on = on;
    this.refresh();
  }

  get busy() {
    return this.messages?.some(isLive) ?? false;
  }

  close() {
    this.#closed = true;
    this.#follower.abort();
  }

  refresh() {
    return this.#act(() => {});
  }

  stop() {
    return this.#act(async () => {
      await api.stop(this.id);
      tabs.tellChanged(this.id);
    });
  }

  send(prompt) {
    return this.#ask(prompt, { trigger: "submit-message" });
  }

  edit(prompt) {
    return this.#ask(prompt, { trigger: "submit-message", messageId: prompt.id });
  }

  regenerate(answer) {
    const prompt = this.messages[this.messages.findIndex(({ id }) => id === answer.id) - 1];
    return this.#ask(prompt, { trigger: "regenerate-message" });
  }

  /** `decision` has `approved`, and may have a `reason` or an `editedInput`. */
  decide({ id }, { type, toolCallId, approval }, decision) {
    const part = {
      type,
      toolCallId,
      state: "approval-responded",
      approval: { id: approval.id, ...decision },
    };
    const messages = [{ id, role: "assistant", parts: [part] }];
    return this.#act(async () => {
      const stream = await api.submit({
        id: this.id,
        trigger: "submit-message",
        messageId: id,
        messages,
      });
      const answer = this.messages.find((message) => message.id === id) ?? blankAnswer(id);
      const call = answer.parts.findLast((each) => each.toolCallId === toolCallId);
      if (call?.state === "approval-requested") call.state = "input-available";
      answer.metadata = { status: "running" };
      this.#on.change(answer);
      return { stream, answer };
    });
  }

  #ask(prompt, how) {
    return this.#act(async () => {
      const stream = await api.submit({ id: this.id, messages: [prompt], ...how });
      const before = this.messages ?? [];
      const replaced = before.findIndex(({ id }) => id === prompt.id);
      const answer = blankAnswer(api.newId());
      this.messages = [...before.slice(0, replaced < 0 ? undefined : replaced), prompt, answer];
      this.#on.change();
      return { stream, answer, prompt };
    });
  }

  /** Actions run in order, so that Stop cannot overtake the prompt that it is meant for. */
  #act(action) {
    const done = this.#actions.then(async () => {
      this.#follower.abort();
      let started;
      try {
        started = await action();
      } finally {
        this.#follower = new AbortController();
        if (this.#closed) started?.stream.close();
        else this.#follow(this.#follower.signal, started);
      }
    });
    this.#actions = done.catch(() => {});
    return done;
  }

  async #follow(signal, started) {
    tabs.joinQueue();
    if (started) await this.#readOwn(started, signal);
    let backoff = 125;
    while (!signal.aborted) {
      try {
        const attached = await this.#catchUp(signal);
        if (started) this.#checkKept(started);
        started = null;
        if (document.hidden || !(attached || this.busy)) break;
        if (!attached || !tabs.mayStream()) await sleep(POLL_MS);
        else if (this.busy) await sleep(125); // The stream was cut off.
        backoff = 125;
      } catch (error) {
        if (signal.aborted) break;
        const passing = error.status === 0 || error.status === 429 || error.status >= 500;
        this.trouble = passing ? `${error.message} Trying again…` : error.message;
        this.#on.change();
        if (!passing) break;
        await sleep((backoff = Math.min(backoff * 2, MAX_BACKOFF_MS)));
      }
    }
    if (!signal.aborted) tabs.leaveQueue();
  }

  /** Loads the messages, then reads the running turn if there is one, and says if there was. */
  async #catchUp(signal) {
    // A glimpse is too short to be spent on waiting for the messages.
    const loadsFirst = this.busy && !tabs.mayStream();
    if (loadsFirst) await this.#load(signal, true);
    const stream = await api.attach(this.id, signal);
    if (!stream) {
      await this.#load(signal, false); // It sees a turn that has only just ended.
      return false;
    }
    await this.#hold(stream, signal, async () => {
      if (!loadsFirst) await this.#load(signal, true);
      let answer;
      for await (const chunk of stream) {
        if (signal.aborted) break;
        if (chunk.type === "start") {
          const find = () => this.messages.find(({ id }) => id === chunk.messageId);
          if (!find()) await this.#load(signal, true);
          if (!find()) this.messages.push(blankAnswer(chunk.messageId));
          answer = Object.assign(find(), blankAnswer(chunk.messageId));
          this.#on.replay();
        }
        apply(answer, chunk);
        this.#on.change(answer);
      }
    });
    return true;
  }

  async #load(signal, willReplay) {
    const stored = await api.messages(this.id, signal);
    signal.throwIfAborted();
    // The stored answer lacks the step that is streaming: show ours until the replay replaces it.
    const ours = willReplay && this.messages?.find(running);
    this.messages = stored.map((theirs) =>
      running(theirs) && theirs.id === ours?.id ? ours : theirs,
    );
    this.trouble = "";
    this.#on.change();
  }

  /** Reads the reply to a request of this tab's, which only adds to the answer. */
  async #readOwn({ stream, answer }, signal) {
    const tell = () => {
      tabs.tellChanged(this.id);
      this.#on.turn();
    };
    await this.#hold(stream, signal, async () => {
      for await (const chunk of stream) {
        if (signal.aborted) break;
        if (chunk.type === "start") {
          answer.id = chunk.messageId;
          tell();
        }
        apply(answer, chunk);
        this.#on.change(answer);
      }
    });
    tell();
  }

  /** Closes the stream once this tab may not keep it, even if `use` waits for a connection. */
  async #hold(stream, signal, use) {
    const timer = setInterval(() => tabs.mayStream() || stream.close(), GLIMPSE_MS);
    signal.addEventListener("abort", stream.close);
    try {
      await use();
    } finally {
      clearInterval(timer);
      signal.removeEventListener("abort", stream.close);
      stream.close();
    }
  }

  /** A turn that fails before it begins leaves nothing in the journal. */
  #checkKept({ prompt, answer }) {
    const { error } = answer.metadata;
    if (prompt && error && !this.messages.some(({ id }) => id === prompt.id))
      this.#on.unsent(prompt, error);
  }
}
