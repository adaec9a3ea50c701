// Calls to the gateway. Addresses are relative, so that the page also works under a proxy's prefix.

const KEY = "whisperq-key";

/** The gateway's answer to a request that it did not serve. */
export class Refusal extends Error {
  /** @param {string} message @param {number} status @param {string} [code] */
  constructor(message, status, code) {
    super(message);
    this.status = status;
    this.code = code;
  }
}

/** @returns {string} */
export function key() {
  return sessionStorage.getItem(KEY) || "";
}

/** It is kept until the tab closes. @param {string} text */
export function setKey(text) {
  sessionStorage.setItem(KEY, text.trim());
}

/** @param {string} path @param {RequestInit} [init] @returns {Promise<Response>} */
export async function call(path, init) {
  // No header can carry such a key, so it cannot be the right one.
  const isSendable = /^[ -~]+$/.test(key());
  const headers = isSendable ? { Authorization: `Bearer ${key()}` } : {};
  const response = await fetch(path, { ...init, headers }).catch(() => {
    throw new Error("the gateway cannot be reached");
  });
  if (response.ok) return response;
  const { error = { message: `the answer was HTTP ${response.status}` } } = await response.json().catch(() => ({}));
  throw new Refusal(error.message, response.status, error.code);
}

/** @returns {Promise<object[]>} */
export async function workers() {
  return (await call("workers")).json();
}

/** @param {File} file @param {Object<string, string>} fields @returns {FormData} */
export function form(file, fields) {
  const data = new FormData();
  for (const [name, value] of Object.entries({ ...fields, file })) data.append(name, value);
  return data;
}

/**
 * @param {File} file
 * @param {Object<string, string>} fields More fields of the form.
 * @param {AbortSignal} signal
 * @param {(text: string) => void} onText Gets all the text so far, from when a worker has the file.
 * @param {(done: number, all: number) => void} onProgress Gets seconds of audio.
 * @returns {Promise<object>} The transcript as `verbose_json`, with words and subtitles.
 */
export async function transcribe(file, fields, signal, onText, onProgress) {
  const usual = { response_format: "verbose_json", stream: "true", "timestamp_granularities[]": "word", "subtitles[]": "vtt" };
  const body = form(file, { ...usual, ...fields });
  const response = await call("v1/audio/transcriptions", { method: "POST", body, signal });
  let text = "";
  onText(text);
  for await (const event of events(response, onProgress)) {
    if (event.type === "error") throw new Error(event.error.message);
    if (event.type === "transcript.text.done") return event;
    text += event.delta;
    onText(text);
  }
  throw new Error("the connection to the gateway broke");
}

/**
 * The gateway writes each server-sent event's data on one line, and its progress in comments.
 * @param {Response} response
 * @param {(done: number, all: number) => void} onProgress
 */
async function* events(response, onProgress) {
  const reader = response.body.pipeThrough(new TextDecoderStream()).getReader();
  let rest = "";
  for (;;) {
    const { done, value } = await reader.read().catch(() => ({ done: true }));
    if (done) return;
    const lines = (rest + value).split("\n");
    rest = lines.pop();
    const progress = lines.filter((line) => line.startsWith(": progress ")).pop();
    if (progress) onProgress(...progress.split(" ").slice(2).map(Number));
    yield* lines.filter((line) => line.startsWith("data:")).map((line) => JSON.parse(line.slice("data:".length)));
  }
}

/**
 * Opens a Realtime session for mono 16-bit samples.
 * @param {number} rate
 * @param {Object<string, string>} transcription Its settings, such as `language`.
 * @param {(text: string) => void} onText Gets all the text so far.
 * @param {(message: string) => void} onFailure Is called once at most.
 * @returns {{send: (samples: Int16Array) => void, close: () => void}}
 */
export function listen(rate, transcription, onText, onFailure) {
  if (!/^[\w!#$%&'*+.^`|~-]*$/.test(key())) {
    onFailure("a browser cannot send this key over a WebSocket");
    return { send() {}, close() {} };
  }
  const address = new URL("v1/realtime", document.baseURI.replace(/^http/, "ws"));
  const socket = new WebSocket(address, ["realtime", `openai-insecure-api-key.${key()}`]);
  const input = { format: { type: "audio/pcm", rate }, transcription };
  const unsent = [JSON.stringify({ type: "session.update", session: { audio: { input } } })];
  const items = new Map();
  const flush = () => socket.readyState === WebSocket.OPEN && unsent.splice(0).forEach((event) => socket.send(event));
  const close = () => {
    socket.onclose = socket.onmessage = null;
    socket.close();
  };
  socket.onopen = flush;
  socket.onclose = () => onFailure("the gateway closed the connection");
  socket.onmessage = ({ data }) => {
    const event = JSON.parse(data);
    if (event.type === "error") {
      close();
      onFailure(event.error.message);
    } else if (event.type === "conversation.item.input_audio_transcription.delta") {
      items.set(event.item_id, (items.get(event.item_id) || "") + event.delta);
      onText([...items.values()].join(" "));
    }
  };
  const send = (samples) => {
    if (socket.readyState > WebSocket.OPEN) return;
    const audio = btoa(String.fromCharCode(...new Uint8Array(samples.buffer)));
    unsent.push(JSON.stringify({ type: "input_audio_buffer.append", audio }));
    flush();
  };
  return { send, close };
}
