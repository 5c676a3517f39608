// The server's routes. Every address is relative, so the app may be mounted under any prefix.

const SILENCE_MS = 60_000; // The server sends heartbeats, so a stream this quiet is dead.

/** A request that failed, with a sentence to show. `status` is 0 if no answer came. */
export class Failure extends Error {
  constructor(message, status = 0) {
    super(message);
    this.status = status;
  }
}

export function newId() {
  const bytes = crypto.getRandomValues(new Uint8Array(12));
  return Array.from(bytes, (byte) => byte.toString(16).padStart(2, "0")).join("");
}

/** Like JSON.parse, but a 64-bit id among a tool's arguments keeps all of its digits. */
export function parseJson(text) {
  const rounded = (value) => typeof value === "number" && Math.abs(value) > Number.MAX_SAFE_INTEGER;
  return JSON.parse(text, (_, value, context) =>
    context && rounded(value) ? JSON.rawJSON(context.source) : value,
  );
}

function unreachable() {
  throw new Failure("The server cannot be reached.");
}

async function request(path, options) {
  const response = await fetch(`api/chat${path}`, { cache: "no-store", ...options }).catch(
    unreachable,
  );
  if (response.ok) return response;
  // Anything but a short plain text is a proxy's error page.
  const plain = response.headers.get("content-type")?.startsWith("text/plain");
  const text = plain ? (await response.text().catch(unreachable)).trim().slice(0, 1000) : "";
  throw new Failure(text || `The server answered with status ${response.status}.`, response.status);
}

const of = (id) => `/${encodeURIComponent(id)}`;
const json = (response) => response.text().then(parseJson).catch(unreachable);
const POST = { method: "POST", headers: { "content-type": "application/json" } };

export const list = (after) =>
  request(after ? `?${new URLSearchParams({ after })}` : "").then(json);
export const messages = (id, signal) => request(`${of(id)}/messages`, { signal }).then(json);
export const remove = (id) => request(of(id), { method: "DELETE" });
export const stop = (id) => request(`${of(id)}/stop`, POST);

export async function submit(body) {
  return new Stream(await request("", { ...POST, body: JSON.stringify(body) }));
}

/** The running turn from its start. Null if none runs, or if it has all the watchers it may. */
export async function attach(id, signal) {
  try {
    const response = await request(`${of(id)}/stream`, { signal });
    return response.status === 204 ? null : new Stream(response);
  } catch (error) {
    if (error.status === 429) return null;
    throw error;
  }
}

/** Server-sent events, parsed. They simply end when the connection does, for whatever reason. */
class Stream {
  #reader;

  constructor(response) {
    // A proxy may answer with its login page, and the message has then not been taken.
    if (!response.headers.get("content-type")?.startsWith("text/event-stream")) unreachable();
    this.#reader = response.body.pipeThrough(new TextDecoderStream()).getReader();
  }

  close = () => void this.#reader.cancel().catch(() => {});

  async *[Symbol.asyncIterator]() {
    for (let rest = ""; ;) {
      const timer = setTimeout(this.close, SILENCE_MS);
      const { value } = await this.#reader.read().catch(() => ({}));
      clearTimeout(timer);
      if (value === undefined) return;
      const lines = value.split("\n");
      lines[0] = rest + lines[0];
      rest = lines.pop();
      for (const line of lines) if (line.startsWith("data: {")) yield parseJson(line.slice(6));
    }
  }
}
