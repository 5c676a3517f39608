// Views of an answer's parts. Each has a `node`, and `show(part, live)` to bring it up to date.

import { answerForm, questionView, toJson } from "./approval.js";
import { fileItem } from "./attachments.js";
import { copy, h, setChildren, setHtml, setText, timeOf } from "./dom.js";

const STATES = {
  preparing: "Preparing",
  queued: "Not started yet",
  approval: "Needs your approval",
  question: "Needs your answer",
  waiting: "Waiting",
  approved: "Approved",
  answered: "Answered",
  running: "Running",
  ok: "Done",
  error: "Failed",
  denied: "Denied",
  not_started: "Not run",
  interrupted: "Interrupted",
};

/** The steps of one agent: what is stored, and then its drafts. */
export class StepsView {
  node = h("div", { class: "agent" });
  #views = new Map();
  #send;

  /** `send(answer, onRefused)` answers a call that waits. */
  constructor(send) {
    this.#send = send;
  }

  show(agent, steps, live) {
    const views = new Map();
    // A stored reply has the same keys as its draft, and so takes over its nodes.
    const add = (step, parts) => {
      const counts = {};
      for (const part of parts) {
        const key = `${step} ${part.type} ${(counts[part.type] = (counts[part.type] ?? 0) + 1)}`;
        const view = this.#views.get(key) ?? this.#viewOf(part);
        view?.show(part, live);
        if (view) views.set(key, view);
      }
    };
    let reply = 0;
    steps.forEach((parts, at) => add(parts[0]?.type === "steering" ? `s${at}` : reply++, parts));
    for (let parts; (parts = live?.draft(agent, reply)); ) add(reply++, parts);
    this.#views = views;
    const nodes = Array.from(views.values(), (view) => view.node);
    setChildren(this.node, nodes);
  }

  #viewOf(part) {
    const fixed = (node) => ({ node, show() {} });
    switch (part.type) {
      case "text":
        return new TextView();
      case "reasoning":
        return new ReasoningView();
      case "call":
        return new CallView(this.#send);
      case "file":
        return fixed(h("ul", { class: "files" }, fileItem(part)));
      case "steering":
        return fixed(h("div", { class: "bubble", dir: "auto" }, part.text));
    }
  }
}

/** A stored text has `html`. A draft has `finished` blocks, the `last` one, and `plain` text. */
class TextView {
  node = h("div", { class: "text markdown", onclick: copyCode });
  #part;
  #lastFinished; // The element of the draft's last finished block.
  #blocks; // How much of the draft's `finished` and `plain` is drawn.
  #pieces;

  show(part) {
    const before = this.#part;
    this.#part = part;
    if (part.html !== undefined) {
      if (part.html !== before?.html) setHtml(this.node, part.html);
      return;
    }
    if (part !== before) [this.#lastFinished, this.#blocks] = [null, 0];
    if (this.#blocks < part.finished.length) {
      const html = part.finished.slice(this.#blocks).join("");
      if (html) this.#lastFinished = setHtml(this.node, html, this.#lastFinished);
      setHtml(this.node, part.last, this.#lastFinished);
      [this.#blocks, this.#pieces] = [part.finished.length, 0];
    }
    const plain = part.plain.slice(this.#pieces).join("");
    this.#pieces = part.plain.length;
    if (plain) endOf(this.node).append(h("span", { class: "raw" }, plain));
  }
}

/** The innermost block at the end, where more of the text belongs. */
function endOf(element) {
  const last = element.lastElementChild;
  return last?.matches("p, ul, ol, li, blockquote, div, pre, pre > code") ? endOf(last) : element;
}

function copyCode({ target }) {
  if (target.matches(".bar button"))
    copy(target, target.closest(".code").querySelector("code").textContent);
}

class ReasoningView {
  #text = new TextView();
  #summary = h("summary");
  node = h("details", { class: "reasoning" }, this.#summary, this.#text.node);

  show(part) {
    setText(this.#summary, part.html === undefined ? "Reasoning…" : "Reasoning");
    this.#text.show(part);
  }
}

class CallView {
  #name = h("span", { class: "name" });
  #gist = h("span", { class: "gist" });
  #state = h("span", { class: "state" });
  #details = h("dl");
  #wait = h("div", { class: "wait" });
  #progress = h("p", { class: "progress" });
  #outcome = h("p", { class: "outcome", dir: "auto" });
  #agent;
  #form = null;
  #waitId;
  #part;
  #drawn;
  #send;

  constructor(send) {
    this.#send = send;
    this.#agent = new StepsView(send);
    this.node = h(
      "div",
      { class: "tool", role: "group" },
      h("details", {}, h("summary", {}, this.#name, this.#gist, this.#state), this.#details),
      this.#agent.node,
      this.#progress,
      this.#outcome,
      this.#wait,
    );
  }

  show(part, live) {
    const isRunning = part.status === "running";
    setText(this.#progress, (isRunning && live?.progress.get(part.id)) || "");
    this.#agent.show(part.id, part.steps ?? [], isRunning || part.status === "waiting" ? live : null);
    if (part === this.#part) return;
    this.#part = part;
    // Drawing the same again would drop a selection, and the place in a long result.
    const facts = JSON.stringify({ ...part, steps: null });
    if (facts !== this.#drawn) this.#draw(part);
    this.#drawn = facts;
  }

  #draw(part) {
    const { name, status, input, output, failure, wait } = part;
    const asks = status === "approval" || status === "question";
    this.node.ariaLabel = `Tool call: ${name}`;
    this.node.dataset.status = status;
    this.#state.classList.toggle("working", status === "running" || status === "preparing");
    setText(this.#name, name);
    setText(this.#state, STATES[status]);
    setText(this.#gist, status === "approval" ? "" : gist(input));
    setText(this.#outcome, failure ?? "");
    const entry = (term, value) =>
      value === undefined
        ? []
        : [h("dt", {}, term), h("dd", {}, typeof value === "string" ? value : toJson(value, 2))];
    this.#details.replaceChildren(...entry("Arguments", input), ...entry("Result", output));
    const until = wait?.until && (status === "approval" ? "Denied if not answered by" : "Until");
    const waits = asks || status === "waiting";
    this.#wait.replaceChildren(
      ...[
        waits && wait?.question && questionView(part),
        waits && until && h("p", { class: "note" }, `${until} ${timeOf(wait.until)}`),
      ].filter(Boolean),
    );
    // A form lasts as long as its wait. So what was typed is still there if an answer is refused.
    if (wait?.id !== this.#waitId) {
      this.#form?.remove();
      [this.#form, this.#waitId] = [null, wait?.id];
    }
    const send = (answer, onRefused) => this.#send({ id: wait.id, ...answer }, onRefused);
    if (asks) this.#form ??= this.node.appendChild(answerForm(part, send));
    if (this.#form) this.#form.hidden = !asks;
  }
}

function gist(input) {
  const entries = input && typeof input === "object" ? Object.entries(input) : [];
  return entries
    .map(([key, value]) => `${key}: ${toJson(value)}`)
    .join(", ")
    .slice(0, 200);
}
