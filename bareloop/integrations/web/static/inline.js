// Markdown within a paragraph: code, emphasis and links, in one pass over the text.

import { h, link } from "./dom.js";

// Marks that wait for their partner. Any more stay text, which bounds both time and nesting.
const MAX_OPEN = 32;

const TOKENS = [
  /\\[!-/:-@[-`{-~]/, // An escaped mark.
  /`+|\*+|_+|~~+|!?\[|\]/,
  /&#?\w{2,8};|<br ?\/?>/,
  /<(?:https?|mailto):[^\s<>]+>/,
  /\bhttps?:\/\/[^\s<>`*[\]"\u3000-\u303f\uff00-\uffef]+/, // CJK punctuation ends it too.
];
const TOKEN = new RegExp(TOKENS.map(({ source }) => source).join("|"), "gi");
// What follows a link's label: (address) or (<address>), perhaps with a "title".
const TARGET = /\( *(?:<([^<>\n]*)>|((?:[^\s()]|\([^\s()]*\))*))(?: +"[^"\n]{0,500}")? *\)/y;
const ENTITIES = {
  "&amp;": "&",
  "&lt;": "<",
  "&gt;": ">",
  "&quot;": '"',
  "&apos;": "'",
  "&nbsp;": "\xa0",
  "&mdash;": "—",
  "&ndash;": "–",
  "&copy;": "©",
};
const WORD = /[\p{L}\p{N}]/u;
const PUNCTUATION = /[!-/:-@[-`{-~]/;

/** The text as a span. `<br>` breaks a line only in a table's cell, which has no other way. */
export function inline(text, { cell = false } = {}) {
  const out = []; // Strings and nodes.
  const open = []; // Each mark, with its index in `out`.
  const closingTicks = tickFinder(text);
  let at = 0;

  function push(mark, token) {
    if (open.length === MAX_OPEN) return out.push(token);
    open.push({ mark, index: out.length });
    out.push(token);
  }

  function code(token) {
    const end = closingTicks(token.length, at);
    if (end < 0) return out.push(token);
    const body = text.slice(at, end);
    const padded = body.startsWith(" ") && body.endsWith(" ") && body.trim();
    out.push(h("code", {}, padded ? body.slice(1, -1) : body));
    at = end + token.length;
  }

  function emphasis(token) {
    const mark = token[0];
    const before = text[at - token.length - 1] ?? " ";
    const after = text[at] ?? " ";
    const hugs = (inner, outer) =>
      inner.trim() &&
      !(WORD.test(outer) && (mark === "_" || (token.length < 2 && PUNCTUATION.test(inner))));
    if (token.length > 3 || (/\d/.test(before) && /\d/.test(after))) return out.push(token); // 2*3*4
    let left = token.length;
    while (left && hugs(before, after)) {
      const found = open.findLastIndex((each) => each.mark === mark);
      if (found < 0) break;
      const { index } = open[found];
      // In `**a*b*c**`, the first single star opens; it does not close half of the pair.
      if (hugs(after, before) && out[index].length + token.length === 3) break;
      const used = Math.min(left, out[index].length, 2);
      const tag = mark === "~" ? "del" : used === 2 ? "strong" : "em";
      const wrapped = wrap(tag, out.splice(index + 1));
      out.push(wrapped);
      out[index] = out[index].slice(used);
      open.length = out[index] ? found + 1 : found;
      left -= used;
    }
    if (left && hugs(after, before)) push(mark, mark.repeat(left));
    else out.push(mark.repeat(left));
  }

  function bracket() {
    const found = open.findLastIndex((each) => each.mark === "[");
    if (found < 0) return out.push("]");
    const [{ index }] = open.splice(found, 1);
    TARGET.lastIndex = at;
    const target = TARGET.exec(text);
    const anchor = target && link(target[1] ?? target[2], []);
    if (!anchor) return out.push("]");
    // An image becomes a link too: fetching it would tell a stranger what its address holds.
    const label = wrap("span", out.splice(index).slice(1));
    for (const inner of label.querySelectorAll("a")) inner.replaceWith(inner.textContent);
    anchor.append(label.textContent ? label : anchor.href);
    out.push(anchor);
    open.length = found;
    at = TARGET.lastIndex;
  }

  function bareLink(token) {
    let end = token.length;
    let unmatched = token.split(")").length - token.split("(").length;
    while (".,;:!?'_~".includes(token[end - 1]) || (token[end - 1] === ")" && unmatched-- > 0))
      end--;
    const address = token.slice(0, end);
    out.push(link(address, address) ?? address);
    at -= token.length - end;
  }

  for (;;) {
    TOKEN.lastIndex = at;
    const match = TOKEN.exec(text);
    out.push(text.slice(at, match?.index));
    if (!match) break;
    const [token] = match;
    at = TOKEN.lastIndex;
    if (token[0] === "\\") out.push(token[1]);
    else if (token[0] === "`") code(token);
    else if ("*_~".includes(token[0])) emphasis(token);
    else if ("![".includes(token[0])) push("[", token);
    else if (token === "]") bracket();
    else if (token[0] === "&") out.push(entity(token));
    else if (/^<br/i.test(token)) out.push(cell ? h("br") : token);
    else if (token[0] === "<") out.push(link(token.slice(1, -1), token.slice(1, -1)) ?? token);
    else bareLink(token);
  }
  return wrap("span", out);
}

/** Joins neighbouring strings first, which `normalize()` would do in quadratic time. */
function wrap(tag, items) {
  const joined = [];
  for (const item of items) {
    if (typeof item === "string" && typeof joined.at(-1) === "string")
      joined.push(joined.pop() + item);
    else joined.push(item);
  }
  return h(tag, {}, joined);
}

/** Finds the next run of so many backticks, and never searches twice for one that is absent. */
function tickFinder(text) {
  const last = new Map();
  for (const run of text.matchAll(/`+/g)) last.set(run[0].length, run.index);
  const runs = /`+/g;
  return (length, from) => {
    if (!(last.get(length) >= from)) return -1;
    runs.lastIndex = from;
    for (let run; (run = runs.exec(text));) if (run[0].length === length) return run.index;
    return -1;
  };
}

function entity(token) {
  const number = token[1] === "#" && Number(`0${token.slice(2, -1)}`);
  const valid = Number.isInteger(number) && number > 31 && number <= 0x10ffff;
  return valid ? String.fromCodePoint(number) : (ENTITIES[token] ?? token);
}
