// The box to write in. A draft stays until the server has taken it, also through a reload, but
// it is shown again only once the server has said that the same user is looking.

import { newId } from "./api.js";
import { fileItem, readFile } from "./attachments.js";
import { byId, submitOnEnter } from "./dom.js";

export class Composer {
  #field = byId("prompt");
  #files = [];
  #reading = Promise.resolve();
  #key;
  #isRestored = false;
  #viewer;
  #messageId; // The same until the draft changes, so that sending it twice starts one turn.
  #submitted = null; // The id of the message that is on its way.
  #sending = Promise.resolve();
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
    this.#isRestored = false;
    this.#fill("", []);
    if (this.#viewer) this.#restoreDraft();
  }

  /** `viewer.id` differs between users. Unless `viewer.isUser`, it may also change for one. */
  seenBy(viewer) {
    if (this.#viewer && (!viewer.isUser || viewer.id === this.#viewer)) return;
    const key = `viewer ${location.pathname}`;
    if (this.#viewer) this.#fill("", []);
    if (drafts((storage) => storage.getItem(key)) !== viewer.id) this.#forgetDrafts();
    drafts((storage) => storage.setItem(key, viewer.id));
    this.#viewer = viewer.id;
    this.#restoreDraft();
  }

  /** The chat is not this user's, so its draft is not either. */
  discard() {
    this.#fill("", []);
    drafts((storage) => storage.removeItem(this.#key));
  }

  /** Puts a message back, ahead of whatever has been written since. */
  restore({ text, files = [] }) {
    this.#fill([text, this.#field.value].filter(Boolean).join("\n\n"), [...files, ...this.#files]);
  }

  #restoreDraft() {
    if (this.#isRestored) return;
    this.#isRestored = true;
    const text = drafts((storage) => storage.getItem(this.#key));
    if (text) this.restore({ text });
  }

  #forgetDrafts() {
    const isDraft = (key) => key.startsWith(`draft ${location.pathname} `);
    drafts((storage) => Object.keys(storage).filter(isDraft).forEach((it) => delete storage[it]));
  }

  /** Messages are sent in order, so one that is entered while another is on its way waits. */
  #submit() {
    if (this.#submitted === this.#messageId) return;
    this.#submitted = this.#messageId;
    this.#sending = this.#sending
      .then(() => this.#reading)
      .then(() => this.#send())
      .then(() => (this.#submitted = null));
  }

  async #send() {
    const [key, text, files] = [this.#key, this.#field.value, this.#files];
    if (!text.trim() && !files.length) return;
    if (!(await this.#on.send({ id: this.#messageId, text, files }))) return;
    drafts((storage) => storage.removeItem(key));
    if (key !== this.#key) return;
    // Whatever was added while the message was on its way is the next draft.
    const unsent = this.#files.filter((file) => !files.includes(file));
    this.#fill(this.#field.value.replace(text, ""), unsent);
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
    if (this.#isRestored) drafts((storage) => storage.setItem(this.#key, this.#field.value));
  }
}

function drafts(use) {
  try {
    return use(sessionStorage);
  } catch {
    return null; // It is full or turned off; the draft is still in the box.
  }
}
