// Confirms an operator's change, sends it, and reports its result.

import { getElement, h } from "./dom.js";
import { ApiError, callApi } from "./session.js";

/** @typedef {import("./widgets.js").JsonObject} JsonObject */

const CHANGE_TIMEOUT_MS = 10_000;
const TOAST_MS = 30_000;
/** The gateway closes a connection after a minute, so a request cannot apply much later. */
const MAX_UNCERTAINTY_MS = 70_000;
const AUTHOR = "the dashboard";

const dialog = /** @type {HTMLDialogElement} */ (document.getElementById("change-dialog"));

/** Dispatches `change` once the gateway may have a new state. */
export const changeEvents = new EventTarget();

let toastTimer = 0;
let isSending = false;

/** @type {Set<string>} The ids in the latest history. */
let knownIds = new Set();

/** @type {{ previousIds: Set<string>, sentAtMs: number } | undefined} A change with no response. */
let uncertainChange;

/**
 * @param {string} text
 * @param {string} [changeId] The id of a change that can be undone.
 */
export function showToast(text, changeId) {
  const undoButton = changeId && h("button", { onclick: () => undoChange(changeId) }, "Undo");
  getElement("toast").replaceChildren(h("p", {}, text, undoButton));
  clearTimeout(toastTimer);
  toastTimer = setTimeout(hideToast, TOAST_MS);
}

function hideToast() {
  if (getElement("toast").contains(document.activeElement)) restoreFocus();
  getElement("toast").replaceChildren();
}

/** The button that had the focus is usually replaced by the change that it made. */
function restoreFocus() {
  /** @type {HTMLElement | null} */
  const heading = document.querySelector("header h1");
  heading?.focus({ preventScroll: true });
}

/**
 * Throws an `ApiError` if the gateway rejects the change. Does nothing while another is being sent.
 * @param {string} path
 * @param {JsonObject} body
 */
async function sendChange(path, body) {
  if (isSending) return;
  isSending = true;
  const sent = { previousIds: knownIds, sentAtMs: performance.now() };
  getElement("confirm").textContent = "Sending…";
  try {
    const { id, text, confirmed, saved } = await callApi(path, CHANGE_TIMEOUT_MS, { who: AUTHOR, ...body });
    const unconfirmedWarning = confirmed ? "" : " Redis is unavailable, so it applies on this gateway only.";
    const unsavedWarning = saved ? "" : " It is not saved to disk yet, so a restart can lose it.";
    uncertainChange = undefined;
    showToast(`Done: ${text}.${unconfirmedWarning}${unsavedWarning}`, path === "undo" ? undefined : id);
  } catch (error) {
    if (error instanceof ApiError) throw error;
    uncertainChange = sent;
    showToast("The gateway has not responded. The change may still apply, and this page will say so.");
  } finally {
    isSending = false;
    getElement("confirm").textContent = "Confirm";
  }
  dialog.close();
  const undoButton = getElement("toast").querySelector("button");
  if (undoButton) undoButton.focus();
  else restoreFocus();
  changeEvents.dispatchEvent(new Event("change"));
}

/**
 * Reports the result of a change that got no response, once the gateway's history shows it.
 * @param {JsonObject[]} history
 */
export function reconcileChanges(history) {
  knownIds = new Set(history.map(({ id }) => id));
  if (!uncertainChange) return;
  const { previousIds, sentAtMs } = uncertainChange;
  const change = history.find(({ id, who }) => who === AUTHOR && !previousIds.has(id));
  if (change) showToast(`It has applied: ${change.text}.`, change.undoable ? change.id : undefined);
  else if (performance.now() - sentAtMs > MAX_UNCERTAINTY_MS) showToast("The change has not applied.");
  else return;
  uncertainChange = undefined;
}

/** @param {string} changeId */
export const undoChange = (changeId) =>
  sendChange("undo", { id: changeId }).catch((error) => showToast(error.message));

/** @type {import("./widgets.js").View["confirmChange"]} */
export function confirmChange(question, operation, action) {
  const hasRatio = operation === "set" && action.action === "degrade";
  getElement("change-form").closest("form")?.reset();
  getElement("question").textContent = question;
  getElement("change-error").textContent = "";
  getElement("ratio-row").hidden = !hasRatio;
  getElement("duration-row").hidden = operation !== "set";
  getElement("change-form").onsubmit = (event) => {
    event.preventDefault();
    const body = {
      [operation]: hasRatio ? { ...action, share: getElement("ratio").value } : action,
      for: getElement("duration").value || undefined,
      why: getElement("reason").value,
    };
    sendChange(operation, body).catch((error) => (getElement("change-error").textContent = error.message));
  };
  dialog.showModal();
}

getElement("cancel").onclick = () => dialog.close();
