// Talks to the pack's routes, and holds what the server last said.
import { api } from "../../../scripts/api.js";
import { t, words } from "./strings.js";

const RETRY_MS = 3000;
const LOOKS = 8;
const LOOK_EVERY_MS = 200;
const watchers = new Set();
let pageText = "";
let isAsking = false;
let isStale = false; // something has changed since the request under way was sent
let retry;
let looking;
let looksLeft = 0;

// `actions` has each button's progress or result. Its members are replaced, never changed.
export const state = {
  page: null,
  trouble: "",
  isRunning: false,
  actions: {},
  search: null,
  searches: [],
  searchProgress: null,
};

export function watch(watcher) {
  watchers.add(watcher);
  return () => watchers.delete(watcher);
}

// One part that fails must not stop the others.
export function runEach(parts) {
  for (const part of parts) {
    try {
      part();
    } catch (error) {
      console.error("Attention Router:", error);
    }
  }
}

export function update(changes = {}) {
  Object.assign(state, changes);
  runEach([...watchers]);
}

// The canvas changes some time after the event that tells of it, as when another workflow opens.
// So the watchers look a few times, and then rest.
export function lookSoon() {
  looksLeft = LOOKS;
  looking ??= setInterval(() => {
    update();
    if (--looksLeft > 0) return;
    clearInterval(looking);
    looking = null;
  }, LOOK_EVERY_MS);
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
  throw new Error(words(answer?.cause) || t("httpError", { status: response.status }));
}

function take(page) {
  const text = JSON.stringify({ ...page, result: "" });
  update({ page: text === pageText ? state.page : page, trouble: "" });
  pageText = text;
}

export async function refresh() {
  isStale = true;
  if (isAsking) return;
  isAsking = true;
  clearTimeout(retry);
  try {
    while (isStale) {
      isStale = false;
      take(await request("page"));
    }
  } catch (error) {
    update({ trouble: error.message });
    retry = setTimeout(refresh, RETRY_MS);
  } finally {
    isAsking = false;
  }
}

// A status is a `kind`, which is "busy" or a severity, and a `text`.
export function tell(action, status) {
  update({ actions: { ...state.actions, [action]: status } });
}

export function forgetResults() {
  const busy = Object.entries(state.actions).filter(([, { kind }]) => kind === "busy");
  if (busy.length < Object.keys(state.actions).length)
    update({ actions: Object.fromEntries(busy) });
}

export async function post(name, body = {}) {
  const page = await request(name, body);
  take(page);
  return page.result;
}

export function followServer() {
  let waiting = null;
  // Every tab gets a status on connecting and whenever the queue changes, and null on losing touch.
  const noteStatus = (status) => {
    const before = waiting;
    waiting = status?.exec_info?.queue_remaining ?? null;
    // A result may say what to do once ComfyUI is closed, so it stays until ComfyUI is back.
    if (waiting !== null && (before === null || waiting > before)) forgetResults();
    update({ isRunning: waiting > 0 });
    refresh();
  };
  api.addEventListener("status", ({ detail }) => noteStatus(detail));
  // The first may have come before the pack was set up.
  api
    .fetchApi("/prompt")
    .then(async (answer) => waiting ?? noteStatus(await answer.json()))
    .catch(console.warn);
  api.addEventListener("execution_cached", refresh); // the run has begun
  api.addEventListener("attention_router.changed", refresh);
  api.addEventListener("attention_router.progress", ({ detail }) => {
    if (state.actions.selfTest?.kind === "busy") tell("selfTest", { kind: "busy", ...detail });
  });
  window.addEventListener("focus", refresh); // the user may have edited settings.json
  refresh();
}
