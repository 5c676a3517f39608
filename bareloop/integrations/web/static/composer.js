// The box to write in. A draft stays until the server has taken it, also through a reload.

import { newId } from "./api.js";
import { fileItem, readFile } from "./attachments.js";
import { plainText } from "./chunks.js";
import { byId, submitOnEnter } from "./dom.js";

export class Composer {
  #field = byId("prompt");
  #files = [];
  #reading = Promise.resolve();
  #key;
  #messageId; // The same until the draft changes, so that sending it twice starts one turn.
  #sending = false;
  #on;

  /** `on.send(message)` resolves to whether the server took it. `on.problem(text)` shows one. */
  constructor(on) {
    this.#on = on;
    const [main, picker] = [byId("main"), byId("picker")];
    byId("composer").addEventListener("submit", (event) => {
      event.preventDefault();
      this.#submit();
    });
    byId("attach").addEventListener("click", () => picker.click());
    picker.addEventListener("change", () => {
      this.#attach(picker.files);
      picker.value = "";
    });
    this.#field.addEventListener("keydown", submitOnEnter);
    this.#field.addEventListener("input", () => this.#changed());
    this.#field.addEventListener("paste", (event) => {
      const { files, types } = event.clipboardData;
      // Office programs add a picture of the text that was copied.
      if (!files.length || (types.includes("text/html") && types.includes("text/plain"))) return;
      event.preventDefault();
      this.#attach(files);
    });
    for (const type of ["dragover", "dragleave", "drop"]) {
      document.addEventListener(type, (event) => {
        if (!event.dataTransfer.types.includes("Files")) return;
        event.preventDefault();
        main.classList.toggle("dropping", type === "dragover");
        if (type === "drop") this.#attach(event.dataTransfer.files);
      });
    }
  }

  open(chatId) {
    this.#key = `draft ${location.pathname} ${chatId}`;
    this.#fill(drafts((storage) => storage.getItem(this.#key)) ?? "", []);
  }

  set busy(busy) {
    byId("stop").hidden = !busy;
    byId("send").hidden = busy;
  }

  /** Puts a message back, ahead of whatever has been written since. */
  restore(message) {
    const text = [plainText(message), this.#field.value].filter(Boolean).join("\n\n");
    this.#fill(text, [...message.parts.filter((part) => part.type === "file"), ...this.#files]);
  }

  async #submit() {
    if (this.#sending || byId("send").hidden) return;
    this.#sending = true;
    await this.#reading;
    const [key, text, files] = [this.#key, this.#field.value, this.#files];
    const parts = text.trim() ? [...files, { type: "text", text }] : files;
    if (parts.length && (await this.#on.send({ id: this.#messageId, role: "user", parts }))) {
      drafts((storage) => storage.removeItem(key));
      // Whatever was added while the message was on its way is the next draft.
      const rest = this.#field.value.replace(text, "");
      if (key === this.#key)
        this.#fill(
          rest,
          this.#files.filter((file) => !files.includes(file)),
        );
    }
    this.#sending = false;
  }

  #attach(files) {
    this.#on.problem("");
    for (const file of files) {
      this.#reading = this.#reading
        .then(() => readFile(file))
        .then((part) => this.#setFiles([...this.#files, part]))
        .catch((error) => this.#on.problem(error.message));
    }
  }

  #fill(text, files) {
    this.#field.value = text;
    this.#setFiles(files);
  }

  #setFiles(files) {
    this.#files = files;
    const remove = (file) => () => {
      this.#setFiles(files.filter((other) => other !== file));
      this.#field.focus();
    };
    byId("attachments").replaceChildren(...files.map((file) => fileItem(file, remove(file))));
    this.#changed();
  }

  #changed() {
    this.#messageId = newId();
    drafts((storage) => storage.setItem(this.#key, this.#field.value));
  }
}

function drafts(use) {
  try {
    return use(sessionStorage);
  } catch {
    return null; // It is full or turned off; the draft is still in the box.
  }
}
