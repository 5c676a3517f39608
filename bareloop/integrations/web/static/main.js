// Joins the pieces of the page. The address's fragment names the open chat.

import * as api from "./api.js";
import { Chat } from "./chat.js";
import { plainText } from "./chunks.js";
import { Composer } from "./composer.js";
import { announce, byId, hasKeyboard, setText } from "./dom.js";
import { MARKS } from "./messages.js";
import { Sidebar } from "./sidebar.js";
import * as tabs from "./tabs.js";
import { Transcript } from "./transcript.js";

const FRAME_MS = 30;
const RELIST_MS = 700;
const REPLAY_MS = 150; // Time for a replay to pass what is on screen, so that it does not flicker.

let chat;
let timer = null;
let listTimer;
let wasBusy = false;
let wasTroubled = false;
const changed = new Set();

const problem = (text) => setText(byId("problem"), text);
const composer = new Composer({ send: (prompt) => ask(chat.send(prompt)), problem });
const sidebar = new Sidebar((id) => attempt(remove(id)));
const transcript = new Transcript({
  edit: (prompt) => ask(chat.edit(prompt)),
  regenerate(answer) {
    const last = answer.id === chat.messages.at(-1).id;
    if (last || confirm("Regenerate this answer? All that follows it will be dropped."))
      ask(chat.regenerate(answer));
  },
  decide: (answer, call, decision) => chat.decide(answer, call, decision).catch(rethrowIfRefused),
});

/** The status line says when the server is out of reach, and takes it back when it is not. */
function rethrowIfRefused(error) {
  if (error.status !== 0) throw error;
}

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

async function ask(action) {
  const taken = await attempt(action);
  if (taken) {
    draw();
    transcript.follow();
  }
  return taken;
}

async function remove(id) {
  await api.remove(id);
  tabs.tellChanged(id);
  if (id === chat.id) location.replace(`#${api.newId()}`);
  await sidebar.load();
  byId("new").focus();
}

/** A new chat is listed only once its turn has begun, which no event tells. */
async function listChats() {
  await sidebar.load();
  clearTimeout(listTimer);
  if (chat.busy && !sidebar.has(chat.id)) listTimer = setTimeout(listChats, RELIST_MS);
}

function drawIn(ms) {
  clearTimeout(timer);
  timer = setTimeout(draw, ms);
}

function draw() {
  clearTimeout(timer);
  timer = null;
  const focused = document.activeElement;
  transcript.show(chat.messages ?? [], changed);
  changed.clear();
  composer.busy = chat.busy;
  byId("welcome").hidden = chat.messages?.length !== 0;
  // A failed action and the failed load after it have one cause.
  if (chat.trouble && chat.trouble.startsWith(byId("problem").textContent)) problem("");
  setText(byId("connection"), chat.trouble);
  if (focused !== document.body && !focused.checkVisibility()) focusPrompt();
  if (wasBusy && !chat.busy) sayEnding(chat.messages.at(-1));
  if (wasBusy !== chat.busy || (wasTroubled && !chat.trouble)) listChats();
  [wasBusy, wasTroubled] = [chat.busy, Boolean(chat.trouble)];
}

/** A screen reader gets the answer once, when it is whole. */
function sayEnding(answer) {
  if (!answer?.metadata) return;
  const { status, error } = answer.metadata;
  const ending =
    status === "waiting" ? "A tool call needs your approval." : (error ?? MARKS[status] ?? "");
  announce(`${plainText(answer).slice(-2000)} ${ending}`.trim());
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
    change(message) {
      changed.add(message);
      if (timer === null) drawIn(FRAME_MS);
    },
    replay: () => drawIn(REPLAY_MS),
    turn: listChats,
    unsent(prompt, why) {
      composer.restore(prompt);
      problem(why);
    },
  });
  wasBusy = false;
  problem("");
  composer.open(chat.id);
  sidebar.select(chat.id);
  draw();
  transcript.follow();
  focusPrompt();
}

function refresh(id) {
  if (document.hidden) return;
  if (id === chat.id) chat.refresh();
  sidebar.load();
}

const stop = () => chat.busy && attempt(chat.stop());
// Stop takes the place of Send, so a double click on Send would press it.
byId("stop").addEventListener("click", (event) => event.detail < 2 && stop());
byId("new").addEventListener("click", () => (location.hash = api.newId()));
addEventListener("keydown", (event) => event.key === "Escape" && !event.isComposing && stop());
addEventListener("hashchange", open);
addEventListener("focus", () => chat.busy && tabs.joinQueue());
addEventListener("online", () => refresh(chat.id));
document.addEventListener("visibilitychange", () => refresh(chat.id));
tabs.onChanged(refresh);
open();
sidebar.load();
