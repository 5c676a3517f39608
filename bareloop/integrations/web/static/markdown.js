// Markdown's blocks, drawn as they stream in.
//
// A whole line is read once and its nodes stay, so the cost is linear and a selection survives.
// Only the unfinished last line is a draft, which is taken back and drawn again as it grows.

import { copyButton, h } from "./dom.js";
import { inline } from "./inline.js";

const MAX_DEPTH = 16; // Of lists and quotes; deeper marks stay text.
const LONG_LINE = 1000; // A longer draft is drawn again only when it has grown by an eighth.

const QUOTE = /^ {0,3}> ?/;
const ITEM = /^( *)([-+*]|(\d{1,9})[.)])(?: {1,4}|\t|$)/;
const RULE = /^ {0,3}(?:-[ -]*|\*[ *]*|_[ _]*)$/;
const FENCE = /^( *)(`{3,}(?=[^`]*$)|~{3,})\s*(\S*)/;
const HEADING = /^ {0,3}(#{1,6})\s+/;
const TASK = /^\[([ xX])\] /;

export class Markdown {
  node = h("div", { class: "markdown" });
  #containers = []; // The open quotes and list items, outermost first.
  #leaf = null; // The open paragraph, code block or table.
  #line = ""; // What has come since the last line break.
  #drawn = 0; // How much of that the draft was parsed from.
  #draft = []; // The nodes that show it.
  #drafting = false;
  #tail = this.node; // Where the last text went.

  append(text) {
    const lines = text.replaceAll("\r", "").split("\n");
    const rest = lines.pop();
    for (const line of lines) this.#commit(this.#line + line);
    this.#line += rest;
    if (this.#drawn > LONG_LINE && this.#line.length < this.#drawn * 1.125) {
      this.#draft.push(this.#tail.appendChild(new Text(rest)));
    } else if (rest) {
      this.#dropDraft();
      const before = [[...this.#containers], this.#leaf];
      this.#drafting = true;
      this.#read(this.#line);
      this.#drafting = false;
      [this.#containers, this.#leaf] = before;
      this.#drawn = this.#line.length;
    }
  }

  /** No more text will come. */
  end() {
    if (this.#line) this.#commit(this.#line);
    this.#closeLeaf();
  }

  #commit(line) {
    this.#dropDraft();
    this.#line = "";
    this.#drawn = 0;
    this.#read(line);
  }

  #dropDraft() {
    for (const node of this.#draft.splice(0)) node.remove();
  }

  #add(node, parent = this.#parent) {
    parent.append(node);
    if (this.#drafting) this.#draft.push(node);
    this.#tail = node instanceof Text ? parent : node;
    return node;
  }

  get #parent() {
    return this.#containers.at(-1)?.node ?? this.node;
  }

  #read(line) {
    line = this.#continueContainers(line);
    if (this.#leaf?.fence) return this.#code(line);
    if (!this.#containers.length && !this.#leaf?.lines && line.trim() && indentOf(line) >= 4) {
      if (this.#leaf?.code || !ITEM.test(line)) return this.#indentedCode(line);
    }
    line = this.#openContainers(line);
    let match;
    if (!line.trim()) {
      if (this.#leaf?.code) this.#leaf = { ...this.#leaf, gap: `${this.#leaf.gap}\n` };
      else this.#closeLeaf();
    } else if ((match = FENCE.exec(line))) {
      this.#openCode(match[3], { fence: match[2], indent: match[1].length });
    } else if ((match = HEADING.exec(line))) {
      this.#closeLeaf();
      const title = line
        .slice(match[0].length)
        .trimEnd()
        .replace(/ #{1,6}$/, "");
      this.#add(h(`h${match[1].length}`, {}, inline(title)));
    } else if (isRule(line)) {
      this.#closeLeaf();
      this.#add(h("hr"));
    } else if (this.#leaf?.aligns && line.includes("|")) {
      this.#add(row("td", line, this.#leaf.aligns), this.#leaf.body);
    } else if (!this.#openTable(line)) {
      this.#paragraph(line.trim());
    }
  }

  /** Closes the containers that this line leaves, and strips the marks of the others. */
  #continueContainers(line) {
    for (const [depth, { least, indent }] of this.#containers.entries()) {
      if (!indent && QUOTE.test(line)) line = line.replace(QUOTE, "");
      else if (indent && (indentOf(line) >= least || !line.trim())) line = dedent(line, indent);
      else {
        this.#closeLeaf();
        this.#containers.length = depth;
        break;
      }
    }
    return line;
  }

  #openContainers(line) {
    while (this.#containers.length < MAX_DEPTH && !isRule(line)) {
      const match = QUOTE.exec(line) ?? ITEM.exec(line);
      if (!match) break;
      const [mark, lead, bullet, number] = match;
      if (this.#leaf?.lines && number > 99) break; // A year that ends a wrapped sentence.
      this.#closeLeaf();
      line = line.slice(mark.length);
      if (!bullet) {
        this.#containers.push({ node: this.#add(h("blockquote")) });
        continue;
      }
      const tag = number ? "ol" : "ul";
      let list = this.#parent.lastChild;
      if (list?.localName !== tag) list = this.#add(h(tag, { start: number }));
      const task = TASK.exec(line);
      const box =
        task && h("input", { type: "checkbox", disabled: true, checked: task[1] !== " " });
      if (task) line = line.slice(task[0].length);
      // Models indent by two under "1. ", which is less than CommonMark asks for.
      const node = this.#add(h("li", { class: task && "task" }, box), list);
      this.#containers.push({ node, least: lead.length + 2, indent: mark.length });
    }
    return line;
  }

  #paragraph(line) {
    const first = !this.#leaf?.lines;
    if (first) this.#leaf = { lines: [], node: this.#add(h("p")) };
    this.#add(inline(first ? line : `\n${line}`), this.#leaf.node);
    if (!this.#drafting) this.#leaf.lines.push(line);
  }

  #closeLeaf() {
    const { lines, node } = this.#leaf ?? {};
    // Emphasis and links may span the lines of a paragraph, so read it once more as a whole.
    if (lines?.length > 1 && !this.#drafting) node.replaceChildren(inline(lines.join("\n")));
    this.#leaf = null;
  }

  #openCode(language, more) {
    this.#closeLeaf();
    const code = h("code");
    const bar = h(
      "div",
      { class: "bar" },
      h("span", {}, language),
      copyButton("Copy code", () => code.textContent),
    );
    this.#add(h("div", { class: "code" }, bar, h("pre", { tabindex: 0 }, code)));
    this.#leaf = { code, gap: "", ...more };
  }

  #code(line) {
    const { fence, indent } = this.#leaf;
    const bare = line.trim();
    const closes =
      bare.startsWith(fence) && !bare.replaceAll(fence[0], "") && indentOf(line) < indent + 4;
    if (closes) this.#leaf = null;
    else this.#codeLine(dedent(line, indent));
  }

  #indentedCode(line) {
    if (!this.#leaf?.code) this.#openCode("");
    this.#codeLine(dedent(line, 4));
  }

  #codeLine(line) {
    this.#add(new Text(this.#leaf.gap + line), this.#leaf.code);
    this.#leaf = { ...this.#leaf, gap: "\n" };
  }

  /** A row of dashes makes the paragraph's last line a table's head. */
  #openTable(line) {
    if (this.#drafting || !this.#leaf?.lines || !line.includes("|")) return false;
    const { lines, node } = this.#leaf;
    const dashes = cells(line);
    if (!dashes.every((cell) => /^:?-+:?$/.test(cell))) return false;
    if (!dashes.length || dashes.length !== cells(lines.at(-1)).length) return false;
    const aligns = dashes.map(
      (cell) => cell.endsWith(":") && (cell[0] === ":" ? "center" : "right"),
    );
    const head = h("thead", {}, row("th", lines.pop(), aligns));
    (lines.length ? node.lastChild : node).remove();
    this.#closeLeaf();
    const body = h("tbody");
    this.#add(h("div", { class: "table", tabindex: 0 }, h("table", {}, head, body)));
    this.#leaf = { aligns, body };
    return true;
  }
}

function isRule(line) {
  return RULE.test(line) && line.replaceAll(" ", "").length >= 3;
}

function indentOf(line) {
  return /^[ \t]*/.exec(line)[0].replaceAll("\t", "    ").length;
}

function dedent(line, columns) {
  let at = 0;
  while (columns > 0 && (line[at] === " " || line[at] === "\t"))
    columns -= line[at++] === " " ? 1 : 4;
  return line.slice(at);
}

function cells(line) {
  const pieces = line.trim().split(/(?<!\\)\|/);
  if (!pieces[0]) pieces.shift();
  if (!pieces.at(-1)) pieces.pop();
  return pieces.map((piece) => piece.trim().replaceAll("\\|", "|"));
}

function row(tag, line, aligns) {
  const cell = (text, column) => h(tag, { class: aligns[column] }, inline(text, { cell: true }));
  return h("tr", {}, cells(line).map(cell));
}
