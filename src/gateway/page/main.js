// The page: its controls, and one transcription at a time.

import * as api from "./api.js";
import { downloads } from "./downloads.js";
import * as jobs from "./jobs.js";
import { openMicrophone } from "./microphone.js";
import { clock, draft, element, lines } from "./transcript.js";

const POLL_MS = 3000;
/** A file of so many seconds shows its progress. */
const LONG_S = 60;
const MEDIA_TYPES = { txt: "text/plain", srt: "application/x-subrip", vtt: "text/vtt", wav: "audio/wav" };

/** @param {string} id @returns {HTMLElement} */
const part = (id) => document.getElementById(id);
const player = part("player");

/** Aborts the transcription in progress. */
let current = new AbortController();
/** While the microphone is on, this turns it off and transcribes the recording. @type {?(() => void)} */
let stopRecording = null;
/** The latest recording, which exists nowhere else. @type {?File} */
let recording = null;
/** Whether the latest file is to be sent again once there is a key. */
let awaitsKey = false;
/** The words on the page, and the one that is being played. */
let words = [];
let playing;

/** @param {string} text @returns {string} */
function sentence(text) {
  return text.charAt(0).toUpperCase() + text.slice(1).replace(/`/g, "") + (text.endsWith(".") ? "" : ".");
}

/** @returns {Object<string, string>} */
function options() {
  return { language: part("language").value.trim(), keywords: part("keywords").value.trim() };
}

/** Clears the last result. @param {string} name @param {string} status @returns {AbortSignal} */
function begin(name, status) {
  current.abort();
  current = new AbortController();
  [awaitsKey, words] = [false, []];
  for (const id of ["error", "transcript", "warnings"]) part(id).replaceChildren();
  for (const id of ["player", "legend", "cancel", "again", "progress"]) part(id).hidden = true;
  for (const extension in MEDIA_TYPES) part(`save-${extension}`).hidden = true;
  player.pause();
  part("name").textContent = name;
  part("status").textContent = status;
  part("result").hidden = false;
  return current.signal;
}

/** @param {string} text */
function showDraft(text) {
  const box = part("transcript");
  const isAtEnd = box.scrollTop + box.clientHeight >= box.scrollHeight - 2;
  box.replaceChildren(draft(text));
  if (isAtEnd) box.scrollTop = box.scrollHeight;
}

/** @param {string} warning */
function warn(warning) {
  part("warnings").append(element("li", "", sentence(warning)));
}

/** @param {string} name That of the audio. @param {string} extension @param {string|Blob} content */
function offer(name, extension, content) {
  const link = part(`save-${extension}`);
  URL.revokeObjectURL(link.href);
  link.href = URL.createObjectURL(new Blob([content], { type: MEDIA_TYPES[extension] }));
  link.download = `${name.replace(/\.[^.]*$/, "")}.${extension}`;
  link.hidden = false;
}

/** @param {number} value @param {number} max Both are seconds of audio. */
function showProgress(value, max) {
  Object.assign(part("progress"), { max, value, hidden: max < LONG_S });
}

/** @param {{state: string, done_s: number, duration: ?number}} job */
function showJob({ state, done_s, duration }) {
  part("status").textContent = `${state === "queued" ? "Waiting for a worker" : "Transcribing"}… You can reload this page.`;
  if (duration) showProgress(done_s, duration);
}

/** Shows the buttons around `work`, and any error. @param {AbortSignal} signal @param {() => Promise<void>} work */
async function attend(signal, work) {
  part("cancel").hidden = false;
  try {
    await work();
  } catch (error) {
    if (signal !== current.signal) return;
    part("status").textContent = signal.aborted ? "Cancelled." : "";
    part("error").textContent = signal.aborted ? "" : explain(error);
    awaitsKey = error.status === 401;
  }
  part("cancel").hidden = part("progress").hidden = true;
  part("again").hidden = false;
}

/** @param {File} file @param {string} [liveText] It stays until the file has its own, and if that fails. */
function transcribe(file, liveText = "") {
  jobs.discard();
  const signal = begin(file.name, "Sending…");
  const began = performance.now();
  let text = liveText;
  const onText = (soFar) => {
    part("status").textContent = "Transcribing…";
    if (!liveText) showDraft((text = soFar));
  };
  if (liveText) showDraft(liveText);
  if (file === recording) offer(file.name, "wav", file);
  part("again").onclick = () => transcribe(file, liveText);
  const speakers = part("speaker-count").value.trim() || String(part("speakers").checked);
  const fields = { ...options(), channels: part("split").checked ? "split" : "", speakers, paragraphs: "true" };
  attend(signal, async () => {
    try {
      const job = await jobs.submit(file, fields, signal);
      const transcript = await (job ? jobs.follow(job, signal, showJob) : api.transcribe(file, fields, signal, onText, showProgress));
      showTranscript(file.name, transcript, `, transcribed in ${((performance.now() - began) / 1000).toFixed(1)} s`);
      showPlayer(file, transcript);
    } catch (error) {
      if (text && signal === current.signal) offer(file.name, "txt", `${text}\n`);
      throw error;
    }
  });
}

/** After a reload the page has no file, and so nothing to play or to send again. @param {jobs.Job} job */
async function resume(job) {
  const signal = begin(job.name, "Looking for its job…");
  part("again").onclick = () => resume(job);
  await attend(signal, async () => showTranscript(job.name, await jobs.follow(job, signal, showJob), ""));
  if (signal === current.signal) part("again").hidden = true;
}

/** @param {string} name That of the file. @param {object} transcript @param {string} took */
function showTranscript(name, transcript, took) {
  const { text, language, duration, warnings = [] } = transcript;
  const names = new Map();
  const offerAll = () => Object.entries(downloads(transcript, names)).forEach((download) => offer(name, ...download));
  const what = text && language ? sentence(language).slice(0, -1) : "audio";
  const summary = `${clock(duration)} of ${what}${took}.`;
  part("status").textContent = text ? summary : `No speech was found in ${clock(duration)} of audio.`;
  part("transcript").replaceChildren(lines(transcript, names, offerAll));
  part("transcript").scrollTop = 0;
  words = [...part("transcript").querySelectorAll(".word")];
  warnings.forEach(warn);
  if (text) offerAll();
}

/** @param {File} file @param {{text: string}} transcript */
function showPlayer(file, { text }) {
  URL.revokeObjectURL(player.src);
  player.src = URL.createObjectURL(file);
  player.hidden = false;
  part("legend").hidden = !text;
}

/** Asks for the key if that is what is missing. @param {Error} error @returns {string} */
function explain(error) {
  if (error.code === "busy") return "The workers are busy. Try again in a moment.";
  if (error.status !== 401) return sentence(error.message);
  if (part("key-form").hidden) {
    part("key-form").hidden = false;
    part("key").focus();
  }
  part("key-error").textContent = api.key() && "That key is wrong.";
  return "Enter the gateway's key first.";
}

async function record() {
  jobs.discard();
  const signal = begin("Microphone", "Waiting for the microphone…");
  part("record").disabled = true;
  try {
    // A WebSocket that is refused does not say why.
    await api.workers();
    const microphone = await openMicrophone();
    if (signal.aborted) return void microphone.stop();
    let text = "";
    const onFailure = (cause) => warn(`there is no live text, because ${cause}. The recording goes on`);
    const live = api.listen(microphone.rate, options(), (soFar) => showDraft((text = soFar)), onFailure);
    stopRecording = () => {
      stopRecording = null;
      showRecording(false);
      live.close();
      // Live text has no word times or subtitles, so the whole recording is transcribed once more.
      recording = microphone.stop();
      transcribe(recording, text);
    };
    microphone.start(live.send, stopRecording);
    showRecording(true);
    part("status").textContent = "Listening…";
  } catch (error) {
    if (signal.aborted) return;
    part("status").textContent = "";
    part("error").textContent = explain(error);
  } finally {
    part("record").disabled = false;
  }
}

/** @param {boolean} isOn */
function showRecording(isOn) {
  part("record").textContent = isOn ? "Stop recording" : "Use the microphone";
  part("record").classList.toggle("recording", isOn);
  part("choose").disabled = isOn;
}

/** @param {object} worker @returns {HTMLElement} */
function workerRow(worker) {
  const load = Object.assign(element("meter", ""), { max: worker.max_depth, value: worker.depth });
  load.setAttribute("aria-label", "Queue");
  const streams = worker.streams ? `, ${worker.streams} live` : "";
  const figures = `${worker.depth} of ${worker.max_depth} queued${streams}, ${worker.audio_s_per_s.toFixed(1)} audio s/s`;
  const name = element("span", "faint", `${worker.worker}, on ${worker.device}`);
  return element(
    "li",
    "",
    element("div", "", element("span", "", worker.models.join(", ")), name),
    element("div", "", load, element("span", "faint", figures)),
  );
}

/** @returns {Promise<boolean>} Whether the gateway answered. */
async function showPool() {
  let workers = null;
  try {
    workers = await api.workers();
    const queued = workers.reduce((sum, worker) => sum + worker.depth, 0);
    const some = `${workers.length} worker${workers.length > 1 ? "s" : ""}, ${queued ? `${queued} queued` : "idle"}`;
    part("pool-summary").textContent = workers.length ? some : "No worker is running. Start one with whisperq serve.";
    part("key-form").hidden = true;
  } catch (error) {
    part("pool-summary").textContent = explain(error);
  }
  part("workers").replaceChildren(...(workers || []).map(workerRow));
  part("pool").hidden = !workers || !workers.length;
  return workers !== null;
}

async function watchPool() {
  for (;;) {
    if (!document.hidden && part("key-form").hidden) await showPool();
    await new Promise((resolve) => setTimeout(resolve, POLL_MS));
  }
}

part("key-form").onsubmit = async (event) => {
  event.preventDefault();
  api.setKey(part("key").value);
  if (!(await showPool())) return;
  part("error").textContent = "";
  if (awaitsKey) part("again").click();
};
part("choose").onclick = () => part("file").click();
part("file").onchange = ({ target }) => {
  if (target.files.length) transcribe(target.files[0]);
  // Or choosing the same file again would be no change.
  target.value = "";
};
part("record").onclick = () => (stopRecording || record)();
part("cancel").onclick = () => {
  current.abort();
  jobs.discard();
};

document.ondragover = (event) => {
  if (!event.dataTransfer.types.includes("Files")) return;
  event.preventDefault();
  document.body.classList.add("dragging");
};
document.ondragleave = () => document.body.classList.remove("dragging");
document.ondrop = (event) => {
  const [file, ...others] = event.dataTransfer.files;
  if (!file) return;
  event.preventDefault();
  document.body.classList.remove("dragging");
  if (stopRecording) return warn("stop the recording before you drop a file");
  const entry = event.dataTransfer.items[0].webkitGetAsEntry();
  if (others.length || (entry && entry.isDirectory)) {
    begin("Several files", "");
    part("error").textContent = "Drop one file at a time. For a folder, run whisperq transcribe.";
  } else {
    transcribe(file);
  }
};

part("transcript").onclick = ({ target }) => {
  if (target.dataset.start === undefined || player.hidden || target.isContentEditable) return;
  player.currentTime = Number(target.dataset.start);
  // It is refused when a pause overtakes it, which is no fault.
  player.play().catch(() => {});
};
player.ontimeupdate = () => {
  const now = player.currentTime;
  if (playing) playing.classList.remove("playing");
  playing = words.find(({ dataset }) => dataset.start <= now && now < dataset.end);
  if (playing) playing.classList.add("playing");
};
player.onerror = () => {
  player.hidden = part("legend").hidden = true;
  warn("this browser cannot play the file");
};

if (jobs.saved()) resume(jobs.saved());
watchPool();
