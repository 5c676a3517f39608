// The server's routes. Every address is relative, so the app may be mounted under any prefix.

const SILENCE_MS = 60_000; // The server sends heartbeats, so a stream this quiet is dead.

/** A request that failed, with a sentence to show. `status` is 0 if no answer came. */
export class Failure extends Error {
  constructor(message, status = 0) {
    super(message);
    this.status = status;
  }

  /** Whether the same request may work in a moment. */
  get passing() {
    return this.status === 0 || this.status === 429 || this.status >= 500;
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
  const response = await fetch(`api/${path}`, { cache: "no-store", ...options }).catch(unreachable);
  if (response.ok) return response;
  // Anything but a short plain text is a proxy's error page.
  const plain = response.headers.get("content-type")?.startsWith("text/plain");
  const text = plain ? (await response.text().catch(unreachable)).trim().slice(0, 1000) : "";
  throw new Failure(text || `The server answered with status ${response.status}.`, response.status);
}

/** A proxy may answer with its login page, which is no JSON. The request was then not taken. */
const json = (response) =>
  response.status === 204 ? null : response.text().then(parseJson).catch(unreachable);
const withBody = (method, body) => ({
  method,
  headers: { "content-type": "application/json" },
  body: JSON.stringify(body),
});
const chat = (id) => `chat/${encodeURIComponent(id)}`;
const page = (id, route) => `page/${encodeURIComponent(id)}/${route}`;
const query = (fields) => `?${new URLSearchParams(fields)}`;

export const list = (fields) => request(`chat${query(fields)}`).then(json);
export const remove = (id) => request(chat(id), { method: "DELETE" });
export const rename = (id, title) => request(chat(id), withBody("PATCH", { title }));
export const stop = (id, turn) =>
  request(`${chat(id)}/stop${query({ turn })}`, { method: "POST" }).then(json);
export const ask = (id, body) => request(page(id, "ask"), withBody("POST", body)).then(json);
export const answer = (id, body) => request(page(id, "answer"), withBody("POST", body)).then(json);

/** The chat as it stands, or null if it is still as the `tag` among the fields says. */
export const view = (id, fields) =>
  request(page(id, "view") + query(fields), { signal: AbortSignal.timeout(SILENCE_MS) }).then(json);

/** What is not stored of a turn: the reply that is being written, progress and notices. */
export const live = async (id, turn, signal) =>
  new Stream(await request(page(id, "live") + query({ turn }), { signal }));

/** Server-sent events, parsed. They simply end when the connection does, for whatever reason. */
class Stream {
  #reader;

  constructor(response) {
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
