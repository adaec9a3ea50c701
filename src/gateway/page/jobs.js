// Long files go as durable jobs. The tab remembers its job, so that a reload finds it again.

import { call, form } from "./api.js";

const SAVED = "whisperq-job";
/** A file of this size or length is long. */
const LONG_BYTES = 20e6;
const LONG_S = 300;
const RETRY_MS = 2000;

/** @typedef {{id: string, name: string}} Job */

/** @param {File} file @returns {Promise<boolean>} */
async function isLong(file) {
  if (file.size >= LONG_BYTES) return true;
  const audio = new Audio(URL.createObjectURL(file));
  await new Promise((resolve) => {
    audio.onloadedmetadata = audio.onerror = resolve;
    setTimeout(resolve, RETRY_MS);
  });
  URL.revokeObjectURL(audio.src);
  return Number.isFinite(audio.duration) && audio.duration >= LONG_S;
}

/** @returns {?Job} */
export function saved() {
  return JSON.parse(sessionStorage.getItem(SAVED));
}

/** Cancels the tab's job, and deletes its transcript. */
export function discard() {
  const job = saved();
  sessionStorage.removeItem(SAVED);
  // If this fails, the result expires.
  if (job) call(`v1/jobs/${job.id}`, { method: "DELETE" }).catch(() => {});
}

/**
 * @param {File} file
 * @param {Object<string, string>} fields
 * @param {AbortSignal} signal
 * @returns {Promise<?Job>} Null if the file is short, or the gateway has no jobs.
 */
export async function submit(file, fields, signal) {
  if (!(await isLong(file))) return null;
  try {
    const { id } = await (await call("v1/jobs", { method: "POST", body: form(file, fields), signal })).json();
    sessionStorage.setItem(SAVED, JSON.stringify({ id, name: file.name }));
    return saved();
  } catch (error) {
    if (error.status === 501 || error.code === "no_jobs") return null;
    throw error;
  }
}

/**
 * Waits for a job, also while the gateway is away.
 * @param {Job} job
 * @param {AbortSignal} signal
 * @param {(state: object) => void} onState
 * @returns {Promise<object>} The transcript as `verbose_json`, with words and subtitles.
 */
export async function follow({ id }, signal, onState) {
  for (;;) {
    try {
      const state = await (await call(`v1/jobs/${id}?wait=1`, { signal })).json();
      if (state.state === "done" || state.state === "failed") {
        return await (await call(`v1/jobs/${id}/result?subtitles[]=vtt`, { signal })).json();
      }
      onState(state);
    } catch (error) {
      if (error.status === 404) sessionStorage.removeItem(SAVED);
      if (signal.aborted || (error.code && error.status !== 503)) throw error;
      await new Promise((resolve) => setTimeout(resolve, RETRY_MS));
    }
  }
}
