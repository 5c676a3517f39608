// Drives the app with a real client package: `node clients.mjs MODULES PACKAGE`.
// Each line of stdin is the body of an async function, and each line of stdout what it returned.
import { createRequire } from "node:module";
import { createInterface } from "node:readline";
import { pathToFileURL } from "node:url";

const [modules, name] = process.argv.slice(2);
const lib = await import(pathToFileURL(createRequire(`${modules}/`).resolve(name)));
const warnings = [];
console.warn = (...words) => warnings.push(words.join(" "));

/** What `useChat` makes, without a framework. */
function makeChat(url, id, { messages = [], body, ...options } = {}) {
  const state = {
    status: "ready",
    messages,
    pushMessage: (message) => (state.messages = [...state.messages, structuredClone(message)]),
    popMessage: () => (state.messages = state.messages.slice(0, -1)),
    replaceMessage: (at, message) =>
      (state.messages = state.messages.with(at, structuredClone(message))),
    snapshot: structuredClone,
  };
  const transport = new lib.DefaultChatTransport({ api: `${url}api/chat`, body });
  return new (class extends lib.AbstractChat {})({ id, state, transport, ...options });
}

async function until(condition) {
  while (!condition()) await new Promise((resolve) => setTimeout(resolve, 5));
}

/** CopilotKit, with one agent on the app. */
async function makeCopilot(url, options) {
  const require = createRequire(`${modules}/@copilotkit/core/`);
  const { HttpAgent } = await import(pathToFileURL(require.resolve("@ag-ui/client")));
  const agent = new HttpAgent({ url: `${url}api/agui`, threadId: "c", agentId: "default" });
  const core = new lib.CopilotKitCore({ agents__unsafe_dev_only: { default: agent }, ...options });
  const say = (id, content) => {
    agent.addMessage({ id, role: "user", content });
    return core.runAgent({ agent });
  };
  return { core, agent, say };
}

const kept = {};
const AsyncFunction = until.constructor;
for await (const line of createInterface({ input: process.stdin })) {
  const { url, code } = JSON.parse(line);
  const scope = {
    lib,
    url,
    kept,
    until,
    chat: (options, id = "c") => makeChat(url, id, options),
    stored: async (id = "c") => (await fetch(`${url}api/chat/${id}/messages`)).json(),
    stop: (id = "c") => fetch(`${url}api/chat/${id}/stop`, { method: "POST" }),
    copilot: (options) => makeCopilot(url, options),
    agent: (options) => new lib.HttpAgent({ url: `${url}api/agui`, threadId: "c", ...options }),
  };
  let answer;
  try {
    answer = { value: await AsyncFunction(...Object.keys(scope), code)(...Object.values(scope)) };
  } catch (error) {
    answer = { error: error.stack };
  }
  process.stdout.write(`${JSON.stringify({ ...answer, warnings: warnings.splice(0) })}\n`);
}
process.exit();
