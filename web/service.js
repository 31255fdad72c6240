// Talks to the pack's routes, and tells whoever watches about each new report.
import { api } from "../../scripts/api.js";
import { app } from "../../scripts/app.js";

const TOASTED = "AttentionRouter.toasted";
const watchers = new Set();
export let latest = null;

export async function request(name, body) {
  const post = {
    method: "POST",
    headers: { "Content-Type": "application/json" },
    body: JSON.stringify(body),
  };
  const response = await api.fetchApi(`/attention_router/${name}`, body ? post : {});
  const answer = await response.json().catch(() => ({}));
  if (!response.ok) throw new Error(answer.error ?? `The server answered ${response.status}.`);
  return answer;
}

export function toast(severity, detail) {
  app.extensionManager.toast.add({ severity, summary: "Attention Router", detail, life: 15000 });
}

function toastWhatIsNew(findings) {
  const known = JSON.parse(sessionStorage.getItem(TOASTED) ?? "[]");
  const urgent = findings.filter(
    ({ id, severity }) => severity === "error" || /^(demoted|self-test|override-failed):/.test(id),
  );
  const fresh = urgent.filter(({ id }) => !known.includes(id));
  sessionStorage.setItem(TOASTED, JSON.stringify(urgent.map(({ id }) => id)));
  if (fresh.length) {
    const severity = fresh[0].severity === "error" ? "error" : "warn";
    toast(severity, `${fresh[0].summary} See the Attention tab in the sidebar.`);
  }
}

export function watch(watcher) {
  watchers.add(watcher);
}

// With a route's name, posts to it first.
export async function refresh(action) {
  try {
    latest = await (action ? request(action, {}) : request("page"));
  } catch (error) {
    if (action) toast("error", error.message);
    else console.warn("Attention Router: the report could not be loaded.", error);
    return;
  }
  toastWhatIsNew(latest.content.findings);
  for (const watcher of watchers) watcher(latest);
}
