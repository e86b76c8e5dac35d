// The admin token: login, logout, sharing with other tabs, and the requests that carry it.

import { getElement } from "./dom.js";

/** @typedef {import("./widgets.js").JsonObject} JsonObject */

/** Editors and chat programs add quotes, spaces and invisible characters to what is pasted. */
const TOKEN_PADDING = /^[^!-~]+|[^!-~]+$|^["'`]|["'`]$/g;
const VALID_TOKEN = /^[ -~]+$/;
const WRONG_TOKEN_MESSAGE = "That is not this gateway's admin token.";

/** The token stays in `sessionStorage`, so that it is never written to disk. Tabs pass it on. */
const tabChannel = new BroadcastChannel("session");

/** Dispatches `login` and `logout`. */
export const sessionEvents = new EventTarget();

export const isLoggedIn = () => Boolean(sessionStorage.token);

/** @param {string} errorText */
function showLogin(errorText) {
  sessionStorage.removeItem("token");
  sessionEvents.dispatchEvent(new Event("logout"));
  getElement("login-error").textContent = errorText;
  getElement("login").hidden = false;
  getElement("token").select();
}

/** @param {string} text */
function logIn(text) {
  const token = text.trim().replace(TOKEN_PADDING, "");
  if (!VALID_TOKEN.test(token)) return showLogin(WRONG_TOKEN_MESSAGE);
  sessionStorage.token = token;
  getElement("token").value = "";
  getElement("login").hidden = true;
  sessionEvents.dispatchEvent(new Event("login"));
}

export function logOut() {
  tabChannel.postMessage({ type: "logout" });
  showLogin("");
}

/** The response to a request that the gateway has rejected, as opposed to no response. */
export class ApiError extends Error {}

/**
 * @param {string} path
 * @param {number} timeoutMs
 * @param {JsonObject} [body]
 * @returns {Promise<JsonObject>}
 */
export async function callApi(path, timeoutMs, body) {
  const response = await fetch(`api/${path}`, {
    method: body ? "POST" : "GET",
    headers: { authorization: `Bearer ${sessionStorage.token}`, "content-type": "application/json" },
    body: body && JSON.stringify(body),
    signal: AbortSignal.timeout(timeoutMs),
  });
  if (response.status === 401 || response.status === 403) showLogin(WRONG_TOKEN_MESSAGE);
  if (!response.ok) throw new ApiError(await response.text());
  return response.json();
}

/** Logs in with the URL fragment's single-use code, the stored token, or another tab's token. */
export async function startSession() {
  const code = new URLSearchParams(location.hash.slice(1)).get("code");
  history.replaceState(null, "", location.pathname);
  const response = code ? await fetch("login", { method: "POST", body: code }) : undefined;
  const text = (await response?.text()) ?? "";
  const token = response?.ok ? text : sessionStorage.token;
  if (token) return logIn(token);
  showLogin(text);
  tabChannel.postMessage({ type: "request" });
}

tabChannel.onmessage = ({ data: { type, token } }) => {
  if (type === "request" && isLoggedIn())
    tabChannel.postMessage({ type: "token", token: sessionStorage.token });
  else if (type === "token" && !isLoggedIn()) logIn(token);
  else if (type === "logout") showLogin("");
};
getElement("login").onsubmit = (event) => {
  event.preventDefault();
  logIn(getElement("token").value);
};
onhashchange = startSession;
