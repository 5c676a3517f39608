// Folds the AI SDK's stream into a message of the shape that the server stores.
//
// A streamed text has `pieces` in place of `text`, so that a view can take only what is new.

export const isLive = (message) => ["running", "queued"].includes(message.metadata?.status);
export const isTool = (part) => part.type.startsWith("tool-");
export const textOf = (part) => part.pieces?.join("") ?? part.text;
export const plainText = (message) =>
  message.parts
    .filter((part) => part.type === "text")
    .map(textOf)
    .join("\n\n");

export function apply(message, chunk) {
  const { parts } = message;
  const call = (id = chunk.toolCallId) => parts.findLast((part) => part.toolCallId === id);
  const change = (fields) => Object.assign(call() ?? {}, fields);
  const begin = () =>
    parts.push({
      type: `tool-${chunk.toolName}`,
      toolCallId: chunk.toolCallId,
      state: "input-streaming",
    });
  const [kind] = chunk.type.split("-");
  const writing = () =>
    parts.findLast((part) => part.type === kind && part.id === chunk.id) ?? { pieces: [] };

  if (/delta|output|finish|abort|error/.test(chunk.type)) message.notice = "";
  switch (chunk.type) {
    case "start":
    case "message-metadata":
      message.metadata = { ...message.metadata, ...chunk.messageMetadata };
      break;
    case "error":
      message.metadata = { status: "error", error: chunk.errorText };
      break;
    case "start-step":
      parts.push({ type: "step-start" });
      break;
    case "reset-step":
      parts.length = parts.findLastIndex((part) => part.type === "step-start") + 1;
      break;
    case "text-start":
    case "reasoning-start":
      parts.push({ type: kind, id: chunk.id, pieces: [], open: true });
      break;
    case "text-delta":
    case "reasoning-delta":
      writing().pieces.push(chunk.delta);
      break;
    case "text-end":
    case "reasoning-end":
      writing().open = false;
      break;
    case "tool-input-start":
      begin();
      break;
    case "tool-input-available":
      // A model may use an id again in a later step.
      if (!call() || call().state.startsWith("output")) begin();
      change({ state: "input-available", input: chunk.input });
      break;
    case "tool-approval-request":
      change({ state: "approval-requested", approval: { id: chunk.approvalId } });
      break;
    case "tool-output-available":
    case "tool-output-error":
    case "tool-output-denied":
      change({
        state: chunk.type.slice("tool-".length),
        output: chunk.output,
        errorText: chunk.errorText,
      });
      break;
    case "data-progress":
      (call(chunk.data.toolCallId) ?? {}).progress = chunk.data.text;
      break;
    case "data-notice":
      message.notice = chunk.data.text;
      break;
    case "file":
    case "source-url":
    case "source-document":
    case "data-steering":
      parts.push(chunk);
  }
}
