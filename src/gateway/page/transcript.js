// Makes a transcript's elements. What was said only ever becomes text nodes.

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

/** With split channels, each turn has a line. @param {{text: string, segments: object[]}} transcript @returns {string} */
export function plain({ text, segments }) {
  if (segments.every(({ channel }) => channel === undefined)) return `${text}\n`;
  return segments.map((segment) => `Channel ${segment.channel}:${segment.text}\n`).join("");
}

/** Text that has no times yet. @param {string} text @returns {HTMLElement} */
export function draft(text) {
  return Object.assign(element("p", "", text), { dir: "auto" });
}

/**
 * A line for each segment and each skipped stretch. Whatever can be played has `data-start`.
 * @param {{segments: object[], words: object[], skipped: object[]}} transcript
 * @returns {DocumentFragment}
 */
export function lines({ segments, words = [], skipped }) {
  const unplaced = new Map();
  for (const word of [...words].reverse()) {
    if (!unplaced.has(word.channel)) unplaced.set(word.channel, []);
    unplaced.get(word.channel).push(word);
  }
  const spoken = segments.map((segment) => [segment, sentence(segment, unplaced.get(segment.channel) || [])]);
  const all = [...spoken, ...skipped.map((stretch) => [stretch, gap(stretch)])];
  const fragment = document.createDocumentFragment();
  for (const [{ start, channel }, content] of all.sort(([a], [b]) => a.start - b.start)) {
    const time = element("button", "time", clock(start));
    time.dataset.start = start;
    if (channel !== undefined) content.prepend(element("span", "speaker", `Channel ${channel}`));
    fragment.append(element("div", "line", time, content));
  }
  return fragment;
}

/**
 * The segment's own text gives the spaces, which some scripts lack.
 * @param {object} segment
 * @param {object[]} unplaced Its channel's words, the next one last. Its own are taken out.
 * @returns {HTMLElement}
 */
function sentence(segment, unplaced) {
  const content = draft("");
  let rest = segment.text.trim();
  while (rest && unplaced.length) {
    const { word, start, end, probability } = unplaced[unplaced.length - 1];
    const at = rest.indexOf(word);
    if (start > segment.end) break;
    unplaced.pop();
    if (at < 0) continue;
    const span = element("span", probability < DOUBTFUL ? "word doubtful" : "word", word);
    Object.assign(span.dataset, { start, end });
    span.title = `${clock(start)}, ${Math.round(100 * probability)}% sure`;
    content.append(rest.slice(0, at), span);
    rest = rest.slice(at + word.length);
  }
  content.append(rest);
  return content;
}

/** @param {{start: number, end: number, reason: string, text: ?string}} stretch @returns {HTMLElement} */
function gap({ start, end, reason, text }) {
  const cause = REASONS[reason] || "no words that the model is sure of";
  return element("p", "skipped", `Skipped ${Math.max(0.1, end - start).toFixed(1)} s: ${cause}${text ? ` (“${text}”)` : ""}`);
}
