// The buttons that do something on the server. Each shows its progress, and then its result.
import { button, element } from "../core/elements.js";
import { forgetResults, post, request, tell } from "../core/service.js";
import { t, words } from "../core/strings.js";
import { toast } from "./toasts.js";

async function downloadScript(route) {
  const { name, base64, result } = await request(route);
  const bytes = Uint8Array.from(atob(base64), (character) => character.charCodeAt(0));
  const href = URL.createObjectURL(new Blob([bytes], { type: "application/octet-stream" }));
  Object.assign(element("a"), { href, download: name }).click();
  setTimeout(() => URL.revokeObjectURL(href), 60000);
  return result;
}

const answer = (id, accept) => () => post("offer", { id, accept });

// By its label, each has a slot for its status, a label for while it is busy, and its work.
const BUTTONS = {
  selfTest: () => ["selfTest", "starting", () => post("self_test")],
  retry: () => ["retry", "saving", () => post("clear_demotions")],
  script: () => ["script", "checking", () => downloadScript("script")],
  tritonScript: () => ["script", "checking", () => downloadScript("script?triton_only")],
  switch: (id) => ["gain", "saving", answer(id, true)],
  forgetModel: (model) => ["forget", "saving", () => post("forget", { model })],
  decline: (id) => ["gain", "saving", answer(id, false)],
};

function isInView(line) {
  const { top, bottom, height } = line.getBoundingClientRect();
  return height > 0 && top >= 0 && bottom <= window.innerHeight;
}

// A node may reach beyond the window, and the user may have closed the sidebar meanwhile.
function show(slot, status) {
  tell(slot, status);
  if (![...document.querySelectorAll(".ar-dock > .ar-outcome")].some(isInView)) {
    toast(status.kind, words(status.text));
  }
}

async function act(slot, busyLabel, work) {
  forgetResults();
  show(slot, { kind: "busy", text: t(busyLabel) });
  show(slot, await work().catch((error) => ({ kind: "error", text: error.message })));
}

export function actionButton(actions, name, id) {
  const [slot, busyLabel, work] = BUTTONS[name](id);
  const made = button(name, () => act(slot, busyLabel, work));
  made.disabled = actions[slot]?.kind === "busy";
  return made;
}

// It sticks to the panel's lower edge, however far that has been scrolled.
export function dock(actions) {
  const lines = Object.values(actions).map(({ kind, text }) =>
    Object.assign(element("div", `ar-outcome ar-${kind}`, words(text)), { role: "status" }),
  );
  return lines.length > 0 && element("div", "ar-dock", lines);
}
