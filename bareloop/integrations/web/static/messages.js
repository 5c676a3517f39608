// Views of the user's messages and of the answers. `show(message)` brings one up to date.

import { fileItem } from "./attachments.js";
import { isLive, plainText } from "./chunks.js";
import { button, copyButton, h, link, setChildren, setText, submitOnEnter } from "./dom.js";
import { viewOf } from "./parts.js";

export const MARKS = {
  queued: "Waiting for the answer before it.",
  stopped: "Stopped.",
  cut: "Cut off: the answer reached a limit.",
  filtered: "The model declined to answer, or a content filter stopped it.",
  empty: "The model gave an empty answer.",
  unfinished: "This answer was left unfinished.",
};

export class PromptView {
  #files = h("ul", { class: "files", "aria-label": "Attachments" });
  #bubble = h("div", { class: "bubble", dir: "auto" });
  #edit = button("Edit", () => this.#openEditor(), { class: "quiet" });
  #actions = h(
    "div",
    { class: "actions" },
    copyButton("Copy message", () => plainText(this.message)),
    this.#edit,
  );
  node = h(
    "article",
    { class: "message user", "aria-label": "You" },
    this.#files,
    this.#bubble,
    this.#actions,
  );
  #on;

  constructor(on) {
    this.#on = on;
  }

  show(message) {
    this.message = message;
    const text = plainText(message);
    setText(this.#bubble, text);
    this.#bubble.hidden = !text;
    this.#files.replaceChildren(...this.#fileParts.map((part) => fileItem(part)));
  }

  get #fileParts() {
    return this.message.parts.filter((part) => part.type === "file");
  }

  #openEditor() {
    const close = () => setChildren(this.node, [this.#files, this.#bubble, this.#actions]);
    const cancel = (event) => {
      event.stopPropagation(); // This Escape is not meant to stop a turn.
      close();
      this.#edit.focus();
    };
    const onsubmit = async (event) => {
      event.preventDefault();
      const parts = [
        ...this.#fileParts,
        ...(box.value.trim() ? [{ type: "text", text: box.value }] : []),
      ];
      if (!parts.length || send.disabled) return;
      send.disabled = true;
      if (await this.#on.edit({ id: this.message.id, role: "user", parts })) close();
      send.disabled = false;
    };
    const box = h("textarea", {
      "aria-label": "Edit your message",
      dir: "auto",
      onkeydown: submitOnEnter,
    });
    const send = h("button", { class: "primary" }, "Send again");
    const row = h(
      "div",
      { class: "row" },
      h("span", { class: "note" }, "This replaces all that follows."),
      button("Cancel", cancel),
      send,
    );
    const form = h(
      "form",
      { onsubmit, onkeydown: (event) => event.key === "Escape" && cancel(event) },
      box,
      row,
    );
    box.value = plainText(this.message);
    setChildren(this.node, [this.#files, form]);
    box.focus();
  }
}

export class AnswerView {
  #views = new Map();
  #body = h("div");
  #sources = h("div", { class: "sources" });
  #cited = "";
  #ending = h("p");
  #copy = copyButton("Copy answer", () => plainText(this.message));
  #again = button("", () => this.#on.regenerate(this.message), { class: "quiet" });
  #actions = h("div", { class: "actions" }, this.#copy, this.#again);
  node = h(
    "article",
    { class: "message assistant", "aria-label": "Assistant" },
    this.#body,
    this.#sources,
    this.#ending,
    this.#actions,
  );
  #on;

  constructor(on) {
    this.#on = on;
  }

  show(message) {
    this.message = message;
    const { status, error } = message.metadata ?? {};
    const running = isLive(message);
    this.node.dataset.status = status;
    this.node.ariaBusy = running;
    this.#showParts(message.parts, running);
    this.#showSources(message.parts.filter((part) => part.type.startsWith("source-")));

    const failed = status === "error";
    const ending = failed
      ? (error ?? "The answer failed.")
      : (MARKS[status] ?? (running ? message.notice : ""));
    setText(this.#ending, ending ?? "");
    this.#ending.className = running ? "note working" : failed ? "error" : "mark";
    this.#ending.hidden = !running && !ending;
    this.#actions.hidden = running || status === "waiting";
    this.#copy.hidden = !message.parts.some((part) => part.type === "text");
    setText(this.#again, failed || status === "unfinished" ? "Retry" : "Regenerate");
  }

  #showParts(parts, running) {
    const views = new Map();
    for (const part of parts) {
      const key = `${views.size} ${part.type} ${part.toolCallId}`;
      const view =
        this.#views.get(key) ??
        viewOf(part, (call, decision) => this.#on.decide(this.message, call, decision));
      if (!view) continue;
      view.show(part, running);
      views.set(key, view);
    }
    this.#views = views;
    setChildren(
      this.#body,
      Array.from(views.values(), (view) => view.node),
    );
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
