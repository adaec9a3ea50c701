// Makes a transcript's elements. What was said only ever becomes text nodes.

import { byLabel, label, parts } from "./downloads.js";

/** The colours that style.css has for speakers. */
const COLOURS = 8;
/** A word with a lower probability is marked. */
const DOUBTFUL = 0.5;
const REASONS = {
  no_speech: "no speech",
  repetition: "the model repeated itself",
  hesitation: "only a hesitation",
  echo: "an echo of the other side",
};

/** @param {string} tag @param {string} className @param {...(Node|string)} children @returns {HTMLElement} */
export function element(tag, className, ...children) {
  const made = document.createElement(tag);
  made.className = className;
  made.append(...children);
  return made;
}

/** @param {number} seconds @returns {string} Such as 0:07 or 1:02:03. */
export function clock(seconds) {
  return new Date(seconds * 1000).toISOString().slice(11, 19).replace(/^00:0?|^0/, "");
}

/** Text that has no times yet. @param {string} text @returns {HTMLElement} */
export function draft(text) {
  return Object.assign(element("p", "", text), { dir: "auto" });
}

/**
 * A line for each segment and each skipped stretch. Whatever can be played has `data-start`.
 * @param {{segments: object[], words: object[], skipped: object[]}} transcript
 * @param {Map<string, string>} names Gets the names that the user gives, by label.
 * @param {() => void} onEdit
 * @returns {DocumentFragment}
 */
export function lines({ segments, words = [], skipped }, names, onEdit) {
  const unplaced = byLabel(words);
  const labels = [...new Set(segments.map(label))];
  const tags = [];
  const rename = (own, name) => {
    names.set(own, name || own);
    for (const tag of tags) tag.textContent = names.get(tag.dataset.label) || tag.dataset.label;
    onEdit();
  };
  const sentence = ({ text, ...segment }) => {
    const content = draft("");
    const own = parts(text.trim(), unplaced.get(label(segment)));
    content.append(...own.map((part) => (typeof part === "string" ? part : wordElement(part, onEdit))));
    return content;
  };
  const all = [...segments.map((segment) => [segment, sentence(segment)]), ...skipped.map((stretch) => [stretch, gap(stretch)])];
  const fragment = document.createDocumentFragment();
  let previous = "";
  for (const [part, content] of all.sort(([a], [b]) => a.start - b.start)) {
    const time = element("button", "time", clock(part.start));
    time.dataset.start = part.start;
    const own = label(part);
    if (own && (own !== previous || part.reason)) {
      const tag = element("span", "speaker", own);
      Object.assign(tag, { title: "Click to rename", tabIndex: 0, onfocus: () => edit(tag, (name) => rename(own, name)) });
      tag.dataset.label = own;
      tags.push(tag);
      content.prepend(tag);
    }
    previous = own;
    fragment.append(element("div", own ? `line turn colour-${Math.max(0, labels.indexOf(own)) % COLOURS}` : "line", time, content));
  }
  return fragment;
}

/** @param {object} word @param {() => void} onEdit @returns {HTMLElement} */
function wordElement(word, onEdit) {
  const { start, end, probability } = word;
  const span = element("span", probability < DOUBTFUL ? "word doubtful" : "word", word.word);
  Object.assign(span.dataset, { start, end });
  span.title = `${clock(start)}, ${Math.round(100 * probability)}% sure`;
  const correct = (text) => {
    word.corrected = text;
    span.textContent = text;
    span.classList.remove("doubtful");
    onEdit();
  };
  span.ondblclick = () => edit(span, correct);
  return span;
}

/** Lets the user type over an element until Enter, Escape or a click elsewhere. @param {HTMLElement} target @param {(text: string) => void} onDone */
function edit(target, onDone) {
  if (target.isContentEditable) return;
  const before = target.textContent;
  target.contentEditable = "true";
  target.focus();
  getSelection().selectAllChildren(target);
  target.onkeydown = (event) => {
    if (event.key === "Escape") target.textContent = before;
    if (event.isComposing || !["Enter", "Escape"].includes(event.key)) return;
    event.preventDefault();
    target.blur();
  };
  target.onblur = () => {
    target.onblur = null;
    target.contentEditable = "false";
    getSelection().removeAllRanges();
    onDone(target.textContent.replace(/\s+/g, " ").trim());
  };
}

/** @param {{start: number, end: number, reason: string, text: ?string}} stretch @returns {HTMLElement} */
function gap({ start, end, reason, text }) {
  const cause = REASONS[reason] || "no words that the model is sure of";
  return element("p", "skipped", `Skipped ${Math.max(0.1, end - start).toFixed(1)} s: ${cause}${text ? ` (“${text}”)` : ""}`);
}
