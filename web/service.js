// Talks to the pack's routes, and holds what the server last said.
import { api } from "../../scripts/api.js";
import { t, words } from "./strings.js";

const RETRY_MS = 3000;
const watchers = new Set();
let pageText = "";
let latestRequest = 0;
let retry;

// `actions` has each button's progress or result. Its members are replaced, never changed.
export const state = { page: null, trouble: "", isRunning: false, actions: {} };

export function watch(watcher) {
  watchers.add(watcher);
  return () => watchers.delete(watcher);
}

export function update(changes = {}) {
  Object.assign(state, changes);
  for (const watcher of [...watchers]) watcher();
}

export async function request(name, body) {
  const post = {
    method: "POST",
    headers: { "Content-Type": "application/json" },
    body: JSON.stringify(body),
  };
  const response = await api.fetchApi(`/attention_router/${name}`, body ? post : {}).catch(() => {
    throw new Error(t("noAnswer"));
  });
  const answer = await response.json().catch(() => null);
  if (response.ok && answer) return answer;
  throw new Error(words(answer?.error) || t("httpError", { status: response.status }));
}

function take(page) {
  const text = JSON.stringify({ ...page, result: "" });
  update({ page: text === pageText ? state.page : page, trouble: "" });
  pageText = text;
}

export async function refresh() {
  const number = ++latestRequest;
  clearTimeout(retry);
  try {
    const page = await request("page");
    if (number === latestRequest) take(page);
  } catch (error) {
    if (number !== latestRequest) return;
    update({ trouble: error.message });
    retry = setTimeout(refresh, RETRY_MS);
  }
}

export function tell(action, status) {
  update({ actions: { ...state.actions, [action]: status } });
}

// `work` gives the sentence that says what came of it.
export async function act(action, busyText, work) {
  tell(action, { kind: "busy", text: busyText });
  try {
    tell(action, { kind: "ok", text: await work() });
  } catch (error) {
    tell(action, { kind: "error", text: error.message });
  }
}

export async function post(name, body = {}) {
  const page = await request(name, body);
  take(page);
  return page.result;
}

export function followServer() {
  let waiting = null;
  // Every tab gets a status on connecting and whenever the queue changes, and null on losing touch.
  api.addEventListener("status", ({ detail }) => {
    const before = waiting;
    waiting = detail?.exec_info?.queue_remaining ?? null;
    const ended = Object.entries(state.actions).filter(([, { kind }]) => kind !== "busy");
    const actions = { ...state.actions };
    if (before === null || waiting > before) for (const [name] of ended) delete actions[name];
    update({ isRunning: waiting > 0, actions });
    if (before === null || !waiting || waiting < before) refresh();
  });
  api.addEventListener("attention_router.changed", refresh);
  api.addEventListener("attention_router.progress", ({ detail }) => {
    if (state.actions.selfTest?.kind === "busy") tell("selfTest", { kind: "busy", ...detail });
  });
  window.addEventListener("focus", refresh); // the user may have edited settings.json
  refresh();
}
