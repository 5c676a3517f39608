// Joins the pieces of the page. The address's fragment names the open chat.

import * as api from "./api.js";
import { Chat } from "./chat.js";
import { Composer } from "./composer.js";
import { announce, byId, hasKeyboard, setText } from "./dom.js";
import { MARKS, textOf } from "./messages.js";
import { Sidebar } from "./sidebar.js";
import * as tabs from "./tabs.js";
import { Transcript } from "./transcript.js";

const FRAME_MS = 30;
const RELIST_MS = 10_000;

let chat;
let timer = null;
let drawnState = ""; // The list of chats is loaded again whenever this changes.
let drawnTurn; // The last turn's id and status, once the chat has loaded.

const problem = (text) => setText(byId("problem"), text);
const composer = new Composer({ send, problem });
const sidebar = new Sidebar({
  remove: (id) => attempt(remove(id)),
  rename: (id, title) => attempt(api.rename(id, title).then(() => changed(id))),
});
const transcript = new Transcript({
  edit: (turn, text) => askAgain(turn, text),
  regenerate: (turn) => askAgain(turn),
  answer: (body, onRefused) =>
    chat.answer(body, onRefused).catch((error) => {
      // Another answer came first, so the form that would show this has gone.
      if (error.status === 409) problem(error.message);
      // The status line says when the server is out of reach, and takes it back when it is not.
      else if (error.status !== 0) throw error;
    }),
});

/** Says whether an action worked, and shows why if it did not. */
async function attempt(action) {
  problem("");
  try {
    await action;
    return true;
  } catch (error) {
    problem(error.message);
    return false;
  }
}

function send(message) {
  return ask(message, (why) => {
    composer.restore(message);
    problem(why);
  });
}

async function ask(body, onRefused) {
  const asking = chat.ask(body, onRefused).then(({ notice }) => notice && problem(notice));
  const taken = await attempt(asking);
  if (taken) {
    draw();
    transcript.follow();
  }
  return taken;
}

/** Drops a turn and all after it. The server refuses if the chat is no longer as it was seen. */
async function askAgain(turn, text) {
  const seen = chat.version;
  const dropped = chat.turns.filter(({ number }) => number >= turn.number);
  const ran = [...new Set(dropped.flatMap((each) => each.ran))];
  const dropsLater =
    text === undefined && (dropped.length > 1 || chat.queued[0]?.status === "queued");
  const warnings = [
    dropsLater && "All that follows this answer will be dropped.",
    ran.length &&
      `This drops calls that have run: ${ran.join(", ")}. What they did is not undone, ` +
        "and the model may ask for them again.",
  ].filter(Boolean);
  if (warnings.length && !confirm([...warnings, "Go on?"].join("\n\n"))) return false;
  const taken = await ask({ id: turn.messageId, text, seen }, problem);
  if (taken) focusPrompt();
  return taken;
}

async function remove(id) {
  await api.remove(id);
  if (id === chat.id) location.replace(`#${api.newId()}`);
  await changed(id);
  byId("new").focus();
}

function changed(id) {
  tabs.tellChanged(id);
  return refresh(id);
}

function refresh(id) {
  if (document.hidden) return;
  if (id === chat.id) chat.refresh();
  return sidebar.load();
}

function draw() {
  clearTimeout(timer);
  timer = null;
  const focused = document.activeElement;
  const last = chat.turns?.at(-1);
  transcript.show(chat);
  byId("stop").hidden = !chat.stoppable;
  byId("welcome").hidden = chat.turns?.length !== 0 || chat.queued.length > 0;
  setText(byId("title"), chat.title);
  document.title = chat.title ? `${chat.title} · bareloop` : "bareloop";
  // A failed action and the failed load after it have one cause.
  if (chat.trouble && chat.trouble.startsWith(byId("problem").textContent)) problem("");
  setText(byId("connection"), chat.trouble);
  if (focused !== document.body && !focused.checkVisibility()) focusPrompt();
  const turn = chat.turns && `${last?.id} ${last?.status}`;
  if (last && drawnTurn && turn !== drawnTurn && last.status !== "running") sayEnding(last);
  drawnTurn = turn;
  const state = JSON.stringify([turn, chat.title, !chat.trouble]);
  if (state !== drawnState) sidebar.load();
  drawnState = state;
}

/** A screen reader gets the answer once, when it is whole. */
function sayEnding(turn) {
  const waits = turn.status === "waiting" && "A tool call is waiting.";
  const ending = waits || (turn.error ?? MARKS[turn.status] ?? "");
  announce(`${textOf(turn).slice(-2000)} ${ending}`.trim());
}

/** On a phone, focusing the box would cover half of the screen with a keyboard. */
function focusPrompt() {
  byId(hasKeyboard() ? "prompt" : "scroller").focus({ preventScroll: true });
}

function chatInAddress() {
  try {
    return decodeURIComponent(location.hash.slice(1));
  } catch {
    return "";
  }
}

function open() {
  if (!chatInAddress()) history.replaceState(null, "", `#${api.newId()}`);
  chat?.close();
  chat = new Chat(chatInAddress(), {
    change: () => (timer ??= setTimeout(draw, FRAME_MS)),
    view: ({ viewer }) => composer.seenBy(viewer),
    forbidden: () => composer.discard(),
  });
  drawnTurn = null;
  problem("");
  composer.open(chat.id);
  sidebar.select(chat.id);
  draw();
  transcript.follow();
  focusPrompt();
}

async function showEarlier() {
  const first = byId("messages").firstElementChild;
  await chat.showEarlier();
  const top = first.getBoundingClientRect().top;
  draw();
  byId("scroller").scrollTop += first.getBoundingClientRect().top - top;
}

const stop = () => attempt(chat.stop());
// The second click of a double click would stop the next turn in line.
byId("stop").addEventListener("click", (event) => event.detail < 2 && stop());
byId("new").addEventListener("click", () => (location.hash = api.newId()));
byId("earlier").addEventListener("click", () => attempt(showEarlier()));
addEventListener("keydown", (event) => {
  const isForThePage = !event.isComposing && !event.repeat && event.target.id !== "search";
  if (event.key === "Escape" && isForThePage) stop();
});
addEventListener("hashchange", open);
addEventListener("focus", () => chat.stoppable && tabs.joinQueue());
addEventListener("online", () => refresh(chat.id));
document.addEventListener("visibilitychange", () => refresh(chat.id));
setInterval(refresh, RELIST_MS);
tabs.onChanged(refresh);
open();
