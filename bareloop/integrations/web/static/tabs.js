// What the tabs of one browser tell each other.
//
// A browser opens six connections to a host at most, and Stop needs one. So of the tabs that follow
// a turn, only the three that were used last keep a stream open; the others look in now and then.

import { newId } from "./api.js";

const MAX_STREAMS = 3;

const channel = new BroadcastChannel("bareloop");
const me = newId();
const ahead = new Set(); // The tabs that joined the queue after this one last did.

channel.addEventListener("message", ({ data }) => {
  if (data.joined) ahead.add(data.joined);
  if (data.left) ahead.delete(data.left);
});

export function joinQueue() {
  ahead.clear();
  channel.postMessage({ joined: me });
}

export function leaveQueue() {
  channel.postMessage({ left: me });
}

export function mayStream() {
  return !document.hidden && ahead.size < MAX_STREAMS;
}

export function tellChanged(chatId) {
  channel.postMessage({ changed: chatId });
}

export function onChanged(listener) {
  channel.addEventListener("message", ({ data }) => data.changed && listener(data.changed));
}

addEventListener("pagehide", leaveQueue);
