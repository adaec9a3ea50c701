// Writes a transcript as text and subtitles, with the user's corrections and names. The cues stay the worker's.

/** @param {string} text @returns {string} */
const escaped = (text) => text.replace(/&/g, "&amp;").replace(/</g, "&lt;").replace(/>/g, "&gt;");
/** @param {string} text @returns {string} */
const unescaped = (text) => text.replace(/&lt;/g, "<").replace(/&gt;/g, ">").replace(/&amp;/g, "&");
/** SRT has no escapes, so a word joiner breaks up what a player would obey. @param {string} text @returns {string} */
const withoutTags = (text) => text.replace(/[<{\\]|--(?=>)/g, "$&\u2060");

/** The speaker or channel that a segment or word has, as the worker calls it. @param {object} part @returns {string} */
export function label({ speaker, channel }) {
  return speaker || (channel === undefined ? "" : `Channel ${channel}`);
}

/** Each label's words, the next one last. @param {object[]} words @returns {Map<string, object[]>} */
export function byLabel(words) {
  const unplaced = new Map();
  for (const word of [...words].reverse()) {
    if (!unplaced.has(label(word))) unplaced.set(label(word), []);
    unplaced.get(label(word)).push(word);
  }
  return unplaced;
}

/**
 * Divides text into its words and what lies between them, since some scripts have no spaces.
 * @param {string} text
 * @param {object[]} [unplaced] Its label's words, the next one last. Its own are taken out.
 * @returns {Array<string|object>}
 */
export function parts(text, unplaced = []) {
  const found = [];
  let rest = text;
  // A cue has plain spaces where its word may have no-break ones.
  const spaced = (own) => own.replace(/\s/g, " ");
  while (unplaced.length && spaced(rest).trimStart().startsWith(spaced(unplaced[unplaced.length - 1].word))) {
    const word = unplaced.pop();
    const at = spaced(rest).indexOf(spaced(word.word));
    found.push(rest.slice(0, at), word);
    rest = rest.slice(at + word.word.length);
  }
  return [...found, rest];
}

/** @param {string} text @param {object[]} [unplaced] @returns {string} */
function corrected(text, unplaced) {
  const written = (part) => (typeof part === "string" ? part : "corrected" in part ? part.corrected : part.word);
  return parts(text, unplaced).map(written).join("").replace(/ +/g, " ").replace(/ ?\n\s*/g, "\n").trim();
}

/**
 * @param {object} transcript As `verbose_json`, with paragraphs and WebVTT. A word may have been `corrected`.
 * @param {Map<string, string>} names By label.
 * @returns {{txt: string, srt: string, vtt: string}}
 */
export function downloads({ paragraphs, words = [], vtt }, names) {
  const named = (own) => names.get(own) || own;
  const prefix = (own) => (own ? `${named(own)}: ` : "");
  let unplaced = byLabel(words);
  const texts = paragraphs.map(({ speaker = "", text }) => prefix(speaker) + corrected(text, unplaced.get(speaker)));
  unplaced = byLabel(words);
  const read = (block) => {
    const [, times, voice = "", text] = block.match(/^(.*)\n(?:<v ([^>]*)>)?([^]*)$/);
    const own = unescaped(voice.trimEnd());
    return { times, own, text: corrected(unescaped(text), unplaced.get(own)) };
  };
  const cues = vtt.trim().split("\n\n").slice(1).map(read).filter(({ text }) => text);
  const srtCue = ({ times, own, text }, at) => `${at + 1}\n${times.replace(/\./g, ",")}\n${withoutTags(prefix(own) + text)}\n\n`;
  const vttCue = ({ times, own, text }) => `${times}\n${own && `<v ${escaped(named(own))}>`.replace("-->", "-- >")}${escaped(text)}\n\n`;
  return { txt: `${texts.join("\n\n")}\n`, srt: cues.map(srtCue).join(""), vtt: `WEBVTT\n\n${cues.map(vttCue).join("")}` };
}
