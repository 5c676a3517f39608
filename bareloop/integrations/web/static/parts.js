// Views of an answer's parts. Each has a `node`, and `show(part, running)` to bring it up to date.

import { approvalForm, toJson } from "./approval.js";
import { fileItem } from "./attachments.js";
import { isTool, textOf } from "./chunks.js";
import { h, setText } from "./dom.js";
import { Markdown } from "./markdown.js";

const STATES = {
  "input-streaming": "Preparing",
  "input-available": "Running",
  "approval-requested": "Needs your approval",
  "output-available": "Done",
  "output-error": "Failed",
  "output-denied": "Denied",
};

/** A new view, or null for a part that has none. */
export function viewOf(part, decide) {
  const fixed = (node) => ({ node, show() {} });
  if (part.type === "text") return new TextView();
  if (part.type === "reasoning") return new ReasoningView();
  if (isTool(part)) return new ToolView(part.type.slice("tool-".length), decide);
  if (part.type === "file") return fixed(h("ul", { class: "files" }, fileItem(part)));
  if (part.type === "data-steering")
    return fixed(h("div", { class: "bubble", dir: "auto" }, part.data.text));
  return null;
}

class TextView {
  node = h("div", { class: "text" });
  #markdown;
  #part;
  #shown = ""; // The text drawn so far.
  #taken = 0; // How many of the part's pieces that is.
  #ended = false;

  show(part, running) {
    const fresh =
      part === this.#part ? (part.pieces?.slice(this.#taken).join("") ?? "") : this.#adopt(part);
    this.#part = part;
    this.#taken = part.pieces?.length;
    this.#shown += fresh;
    this.#markdown.append(fresh);
    this.#ended = !(running && part.open);
    if (this.#ended) this.#markdown.end();
  }

  /** A part that was loaded or replayed keeps the nodes, if it only goes on from them. */
  #adopt(part) {
    const text = textOf(part);
    if (
      !this.#markdown ||
      !(this.#ended ? text === this.#shown && !part.open : text.startsWith(this.#shown))
    ) {
      this.#markdown = new Markdown();
      this.#shown = "";
      this.node.replaceChildren(this.#markdown.node);
    }
    return text.slice(this.#shown.length);
  }
}

class ReasoningView {
  #text = new TextView();
  #summary = h("summary");
  node = h("details", { class: "reasoning" }, this.#summary, this.#text.node);

  show(part, running) {
    setText(this.#summary, running && part.open ? "Reasoning…" : "Reasoning");
    this.#text.show(part, running);
  }
}

class ToolView {
  #gist = h("span", { class: "gist" });
  #state = h("span", { class: "state" });
  #details = h("dl");
  #progress = h("p", { class: "progress" });
  #form;
  #drawn = [];
  #name;
  #decide;

  constructor(name, decide) {
    this.#name = name;
    this.#decide = decide;
    const summary = h("summary", {}, h("span", { class: "name" }, name), this.#gist, this.#state);
    const details = h("details", {}, summary, this.#details);
    this.node = h(
      "div",
      { class: "tool", role: "group", "aria-label": `Tool call: ${name}` },
      details,
      this.#progress,
    );
  }

  show(part, running) {
    const { state, input, output, errorText } = part;
    const unfinished = state.startsWith("input");
    this.node.dataset.state = state;
    this.#state.classList.toggle("working", unfinished && running);
    setText(this.#state, unfinished && !running ? "Waiting" : (STATES[state] ?? ""));
    setText(this.#progress, (unfinished && part.progress) || "");

    const facts = [state, input, output, errorText];
    if (facts.every((fact, index) => fact === this.#drawn[index])) return;
    this.#drawn = facts;
    const entry = (term, value) =>
      value === undefined
        ? []
        : [h("dt", {}, term), h("dd", {}, typeof value === "string" ? value : toJson(value, 2))];
    this.#details.replaceChildren(
      ...entry("Arguments", input),
      ...entry("Result", output),
      ...entry("Error", errorText),
    );
    const asks = state === "approval-requested";
    setText(this.#gist, asks ? "" : gist(input));
    if (asks) {
      // The form outlives a reload of the messages, and so does what was typed into it.
      this.#form ??= this.node.appendChild(
        approvalForm(this.#name, input, (decision) => this.#decide(part, decision)),
      );
    } else {
      this.#form?.remove();
      this.#form = null;
    }
  }
}

function gist(input) {
  const entries = input && typeof input === "object" ? Object.entries(input) : [];
  return entries
    .map(([key, value]) => `${key}: ${toJson(value)}`)
    .join(", ")
    .slice(0, 200);
}
