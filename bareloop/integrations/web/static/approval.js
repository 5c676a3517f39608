// The forms that answer a waiting call: an approval with its arguments, and a tool's question.

import { parseJson } from "./api.js";
import { button, h } from "./dom.js";

// Characters that hide or reorder text, so that a person would approve what they did not read.
const UNSEEN = /[^\P{C}\n\t]|[\u2028\u2029\p{Default_Ignorable_Code_Point}]/gu;

const escape = (unit) => `\\u${unit.charCodeAt(0).toString(16).padStart(4, "0")}`;
const spelledOut = (text) => text.replace(UNSEEN, (found) => found.split("").map(escape).join(""));
export const toJson = (value, indent) => spelledOut(JSON.stringify(value, null, indent));

const isCommand = ({ input, wait }) =>
  typeof input?.command === "string" && `\n${wait.question}`.endsWith(`\n${input.command}`);
const diffStart = (call) =>
  isCommand(call) ? -1 : (call.wait.question ?? "").search(/^--- .*\n\+\+\+ /m);
const warning = (text) => text.trim() && h("p", { class: "warning" }, spelledOut(text.trim()));

/** A question is plain text. A workspace's ends in a diff or a command, after any warning. */
export function questionView(call) {
  const { question } = call.wait;
  // The form shows the command.
  if (isCommand(call)) return warning(question.slice(0, -call.input.command.length));
  const at = diffStart(call);
  if (at < 0) return h("p", { class: "question", dir: "auto" }, spelledOut(question));
  const kinds = { "+": "inserted", "-": "deleted", "@": "comment" };
  const lines = spelledOut(question.slice(at).replaceAll("\r\n", "\n").trimEnd()).split("\n");
  const line = (text, number) => h("span", { class: number < 2 ? "comment" : kinds[text[0]] }, text);
  return h(
    "div",
    { class: "question" },
    warning(question.slice(0, at)),
    h("pre", { class: "diff" }, lines.map(line)),
  );
}

/** `send(answer)` rejects if the server refuses it; the call then still waits. */
export function answerForm({ name, input, status, wait }, send) {
  const problem = h("p", { class: "error", role: "alert" });
  const complain = (text) => (problem.textContent = text);
  let sending = false;
  const guarded = (action) => async (event) => {
    event.preventDefault();
    // The second click of a double click may land on the next call's button.
    if (sending || event.detail > 1) return;
    sending = true;
    complain("");
    try {
      await action(event, (answer) => send(answer, complain));
    } catch (error) {
      complain(error.message);
    }
    sending = false;
  };
  const asks = status === "question";
  const { body, controls, onsubmit } = asks ? question(guarded) : approval(input, wait, guarded);
  const label = `${asks ? "Question" : "Approval"} of ${name}`;
  const row = h("div", { class: "row" }, controls);
  return h("form", { "aria-label": label, onsubmit }, body, problem, row);
}

function question(guarded) {
  const box = h("input", {
    type: "text",
    dir: "auto",
    "aria-label": "Your answer",
    placeholder: "Your answer",
  });
  const decline = guarded((_, send) => send({ approved: false }));
  return {
    controls: [box, h("button", { class: "primary" }, "Answer"), button("Decline", decline)],
    onsubmit: guarded((_, send) => send({ approved: true, reason: box.value })),
  };
}

function approval(input, wait, guarded) {
  const fields = Object.entries(typeof input === "object" ? input : { Arguments: input }).map(
    ([key, value]) => field(key, value, wait.isEditable && typeof input === "object"),
  );
  let read = () => Object.fromEntries(fields.map((each) => [each.name, each.read()]));
  const asShown = toJson(read());
  const list = h(
    "div",
    { class: "fields" },
    fields.map(({ node }) => node),
  );
  // A diff says it better than the arguments do, so they are folded away beside one.
  const folded =
    diffStart({ input, wait }) >= 0 && h("details", {}, h("summary", {}, "Arguments"), list);
  const reason = h("input", {
    type: "text",
    dir: "auto",
    "aria-label": "Reason for denying",
    placeholder: "Why not? (optional)",
  });
  const approve = guarded((_, send) => {
    const edited = read();
    return send({ approved: true, editedInput: toJson(edited) === asShown ? undefined : edited });
  });
  // As one object, arguments can also be added and removed.
  const asJson = guarded(({ target }) => {
    const whole = field("Arguments", read(), true);
    read = whole.read;
    list.replaceChildren(whole.node);
    if (folded) folded.open = true;
    whole.node.lastChild.focus();
    target.remove();
  });
  return {
    body: folded || list,
    controls: [
      button("Approve", approve, { class: "primary" }),
      h("button", {}, "Deny"),
      reason,
      wait.isEditable && button("Edit as JSON", asJson, { class: "quiet" }),
    ],
    // Enter in the reason's box submits the form, and that must never approve.
    onsubmit: guarded((_, send) => send({ approved: false, reason: reason.value })),
  };
}

/** Plain text is edited as it is, and any other value as JSON. */
function field(name, value, isEditable) {
  const plain = typeof value === "string" && value.search(UNSEEN) < 0;
  const box = h("textarea", { rows: 1, spellcheck: "false", autocapitalize: "off" });
  box.readOnly = !isEditable;
  box.value = plain ? value : toJson(value, 2);
  // Where a box cannot size itself, it must still hide none of what is approved.
  if (!CSS.supports("field-sizing", "content"))
    new ResizeObserver(() => (box.style.height = `${box.scrollHeight + 2}px`)).observe(box);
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
