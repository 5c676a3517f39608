// The view of a turn: the user's message and its answer.

import { fileItem } from "./attachments.js";
import { button, copyButton, h, link, setChildren, setText, submitOnEnter, timeOf } from "./dom.js";
import { StepsView } from "./parts.js";

export const MARKS = {
  queued: "Queued. It is sent when its turn comes.",
  stopped: "Stopped.",
  cut: "Cut off: the answer reached a limit.",
  filtered: "The model declined to answer, or a content filter stopped it.",
  empty: "The model gave an empty answer.",
  unfinished: "This answer was left unfinished.",
};

export const textOf = (turn) =>
  turn.steps
    .flat()
    .filter((part) => part.type === "text")
    .map((part) => part.text)
    .join("\n\n");

export class TurnView {
  #prompt;
  #answer;

  constructor(on) {
    this.#prompt = new PromptView((text) => on.edit(this.turn, text));
    this.#answer = new AnswerView(() => on.regenerate(this.turn), on.answer);
    this.nodes = [this.#prompt.node, this.#answer.node];
  }

  show(turn, live) {
    if (turn.prompt !== this.turn?.prompt) this.#prompt.show(turn.prompt);
    this.#prompt.isEditable = turn.number !== undefined;
    this.turn = turn;
    this.#answer.show(turn, live);
  }
}

class PromptView {
  #timer = h("p", { class: "note" });
  #files = h("ul", { class: "files", "aria-label": "Attachments" });
  #bubble = h("div", { class: "bubble", dir: "auto" });
  #edit = button("Edit", () => this.#openEditor(), { class: "quiet" });
  #copy = copyButton("Copy message", () => this.#prompt.text);
  #actions = h("div", { class: "actions" }, this.#copy, this.#edit);
  #shown = [this.#timer, this.#files, this.#bubble, this.#actions];
  node = h("article", { class: "message user", "aria-label": "You" }, this.#shown);
  #prompt;
  #replace;

  /** `replace(text)` resolves to whether the server took the new text. */
  constructor(replace) {
    this.#replace = replace;
  }

  set isEditable(can) {
    this.#edit.hidden = !can;
  }

  show(prompt) {
    this.#prompt = prompt;
    setText(this.#bubble, prompt.text);
    this.#bubble.hidden = !prompt.text;
    setText(this.#timer, prompt.at ? `Scheduled for ${timeOf(prompt.at)}` : "");
    this.#timer.hidden = !prompt.at;
    this.#files.replaceChildren(...prompt.files.map((part) => fileItem(part)));
  }

  #openEditor() {
    const cancel = (event) => {
      event.stopPropagation(); // This Escape is not meant to stop a turn.
      setChildren(this.node, this.#shown);
      this.#edit.focus();
    };
    let sending = false; // To disable the button would take the focus from it.
    const onsubmit = async (event) => {
      event.preventDefault();
      if (sending || !(box.value.trim() || this.#prompt.files.length)) return;
      sending = true;
      if (await this.#replace(box.value)) setChildren(this.node, this.#shown);
      sending = false;
    };
    const box = h("textarea", {
      "aria-label": "Edit your message",
      dir: "auto",
      onkeydown: submitOnEnter,
    });
    const row = h(
      "div",
      { class: "row" },
      h("span", { class: "note" }, "This replaces all that follows."),
      button("Cancel", cancel),
      h("button", { class: "primary" }, "Send again"),
    );
    const onkeydown = (event) => event.key === "Escape" && cancel(event);
    box.value = this.#prompt.text;
    setChildren(this.node, [this.#files, h("form", { onsubmit, onkeydown }, box, row)]);
    box.focus();
  }
}

class AnswerView {
  #sources = h("div", { class: "sources" });
  #cited = "";
  #ending = h("p");
  #copy = copyButton("Copy answer", () => textOf(this.#turn));
  #steps;
  #again;
  #actions;
  #turn;

  constructor(regenerate, answer) {
    this.#steps = new StepsView(answer);
    this.#again = button("", regenerate, { class: "quiet" });
    this.#actions = h("div", { class: "actions" }, this.#copy, this.#again);
    this.node = h(
      "article",
      { class: "message assistant", "aria-label": "Assistant" },
      this.#steps.node,
      this.#sources,
      this.#ending,
      this.#actions,
    );
  }

  show(turn, live) {
    const { status, error, steps } = turn;
    const [running, failed] = [status === "running", status === "error"];
    this.#steps.show("", steps, live);
    const ending = failed ? error : (MARKS[status] ?? live?.notice);
    setText(this.#ending, ending ?? "");
    this.#ending.className = running ? "note working" : failed ? "error" : "mark";
    this.#ending.hidden = !running && !ending;
    if (turn === this.#turn) return;

    this.#turn = turn;
    this.node.dataset.status = status;
    this.node.ariaBusy = running;
    this.#showSources(steps.flat().filter((part) => part.type.startsWith("source-")));
    this.#actions.hidden = ["running", "waiting", "queued", "scheduled"].includes(status);
    this.#copy.hidden = !textOf(turn);
    setText(this.#again, failed || status === "unfinished" ? "Retry" : "Regenerate");
  }

  #showSources(parts) {
    const sources = [...new Map(parts.map((part) => [part.url ?? part.title, part])).values()];
    const cited = JSON.stringify(sources.map(({ url, title }) => [url, title]));
    if (cited === this.#cited) return;
    this.#cited = cited;
    const item = ({ url = "", title }) => {
      const anchor = link(url, title || url);
      return h(
        "li",
        {},
        anchor ?? (title || url),
        title && anchor?.hostname && ` · ${anchor.hostname}`,
      );
    };
    this.#sources.hidden = !sources.length;
    this.#sources.replaceChildren(
      "Sources",
      h("ol", { "aria-label": "Sources" }, sources.map(item)),
    );
  }
}
