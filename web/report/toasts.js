// Tells the user of what cannot wait for a look at the sidebar, each thing once.
import { app } from "../../../scripts/app.js";
import { state, watch } from "../core/service.js";
import { t } from "../core/strings.js";

const URGENT = ["demoted", "self-test", "override-failed", "settings"];

export function toast(kind, detail) {
  const severity = { ok: "success", warning: "warn", error: "error" }[kind] ?? "info";
  app.extensionManager.toast.add({ severity, summary: "Attention Router", detail, life: 15000 });
}

function toastNew(storage, key, findings, forgetsTheRest) {
  const known = JSON.parse(storage.getItem(key) ?? "[]");
  const ids = findings.map(({ id }) => id);
  storage.setItem(key, JSON.stringify(forgetsTheRest ? ids : [...new Set([...known, ...ids])]));
  const fresh = findings.find(({ id }) => !known.includes(id));
  if (!fresh) return;
  toast(fresh.severity, t("seeTab", { text: fresh.summary }));
}

export function toastWhatIsNew() {
  let seen = null;
  watch(() => {
    if (state.page === seen) return;
    seen = state.page;
    const { findings, gains, run } = seen.content;
    // What goes wrong in a run is news in each run.
    const inItsRun = (id) => (run.findings.includes(id) ? `${run.prompt_id} ${id}` : id);
    const urgent = findings
      .filter(({ kind, severity }) => severity === "error" || URGENT.includes(kind))
      .map((finding) => ({ ...finding, id: inItsRun(finding.id) }));
    const offered = gains.filter(({ action }) => action === "switch").map(({ id }) => id);
    const offers = findings.filter(({ id }) => offered.includes(id));
    toastNew(sessionStorage, "AttentionRouter.toasted", urgent, true);
    toastNew(localStorage, "AttentionRouter.offered", offers, false);
  });
}
