// The form that approves or denies a call, with its arguments open to editing.

import { parseJson } from "./api.js";
import { button, h } from "./dom.js";

// Characters that hide or reorder text, so that a person would approve what they did not read.
const UNSEEN = /[^\P{C}\n\t]|[\u2028\u2029\p{Default_Ignorable_Code_Point}]/gu;

export function toJson(value, indent) {
  const escape = (unit) => `\\u${unit.charCodeAt(0).toString(16).padStart(4, "0")}`;
  return JSON.stringify(value, null, indent).replace(UNSEEN, (found) =>
    found.split("").map(escape).join(""),
  );
}

/** `decide(decision)` rejects if the server refuses it; the call then still waits. */
export function approvalForm(name, input, decide) {
  const fields = Object.entries(input).map(([key, value]) => field(key, value));
  let read = () => Object.fromEntries(fields.map((each) => [each.name, each.read()]));
  let sending = false;
  const list = h(
    "div",
    { class: "fields" },
    fields.map(({ node }) => node),
  );
  const reason = h("input", {
    type: "text",
    "aria-label": "Reason for denying",
    placeholder: "Why not? (optional)",
  });
  const problem = h("p", { class: "error", role: "alert" });

  const guarded = (action) => async (event) => {
    event.preventDefault();
    // The second click of a double click may land on the next call's button.
    if (sending || event.detail > 1) return;
    sending = true;
    problem.textContent = "";
    try {
      await action(event);
    } catch (error) {
      problem.textContent = error.message;
    }
    sending = false;
  };
  const approve = guarded(() => {
    const edited = read();
    return decide({
      approved: true,
      editedInput: toJson(edited) === toJson(input) ? undefined : edited,
    });
  });
  const deny = guarded(() => decide({ approved: false, reason: reason.value.trim() || undefined }));
  // As one object, arguments can also be added and removed.
  const asJson = guarded(({ target }) => {
    const whole = field("Arguments", read());
    read = whole.read;
    list.replaceChildren(whole.node);
    whole.node.lastChild.focus();
    target.remove();
  });

  // Enter in the reason's box submits the form, and that must never approve.
  return h(
    "form",
    { "aria-label": `Approval of ${name}`, onsubmit: deny },
    list,
    problem,
    h(
      "div",
      { class: "row" },
      button("Approve", approve, { class: "primary" }),
      h("button", {}, "Deny"),
      reason,
      button("Edit as JSON", asJson, { class: "quiet" }),
    ),
  );
}

/** Plain text is edited as it is, and any other value as JSON. */
function field(name, value) {
  const plain = typeof value === "string" && value.search(UNSEEN) < 0;
  const box = h("textarea", { rows: 1, spellcheck: "false", autocapitalize: "off" });
  box.value = plain ? value : toJson(value, 2);
  function read() {
    try {
      return plain ? box.value : parseJson(box.value);
    } catch (error) {
      box.focus();
      throw new Error(`“${name}” is not valid JSON: ${error.message}`);
    }
  }
  return { name, read, node: h("label", {}, h("span", {}, name), box) };
}
