// The buttons that do something on the server. Each shows its progress, and then its result.
import { api } from "../../../scripts/api.js";
import { button, element } from "../core/elements.js";
import { forgetResults, post, request, tell } from "../core/service.js";
import { t, words } from "../core/strings.js";
import { toast } from "./toasts.js";

const MEASURING_NODE = "attention-router-measure";
const POLL_MS = 500;

async function downloadScript(route) {
  const { name, base64, result } = await request(route);
  const bytes = Uint8Array.from(atob(base64), (character) => character.charCodeAt(0));
  const href = URL.createObjectURL(new Blob([bytes], { type: "application/octet-stream" }));
  Object.assign(element("a"), { href, download: name }).click();
  setTimeout(() => URL.revokeObjectURL(href), 60000);
  return result;
}

async function endOf(promptId) {
  const read = async (path) => (await api.fetchApi(path)).json();
  for (;;) {
    const { queue_running, queue_pending } = await read("/queue");
    if (![...queue_running, ...queue_pending].some(([, id]) => id === promptId)) {
      return (await read(`/history/${promptId}`))[promptId]?.status.status_str;
    }
    await new Promise((done) => setTimeout(done, POLL_MS));
  }
}

// As a prompt, so that it never shares the GPU with the user's own, and Cancel ends it.
async function measure() {
  const showProgress = ({ detail: { node, value, max } }) => {
    const text = t("timing", { value, max });
    if (node === MEASURING_NODE) tell("gain", { kind: "busy", text });
  };
  const output = { [MEASURING_NODE]: { class_type: "AttentionBenchmark", inputs: {} } };
  api.addEventListener("progress", showProgress);
  try {
    const { prompt_id } = await api.queuePrompt(0, { output, workflow: { nodes: [] } });
    if ((await endOf(prompt_id)) !== "success") throw new Error(t("timingFailed"));
  } finally {
    api.removeEventListener("progress", showProgress);
  }
  const { gains } = (await request("page")).content;
  const isFound = gains.some(({ id }) => id === "fastest-is-quicker");
  return { kind: "ok", text: t(isFound ? "timedQuicker" : "timedNoGain") };
}

const answer = (id, accept) => () => post("offer", { id, accept });

// By its label, each has a slot for its status, a label for while it is busy, and its work.
const BUTTONS = {
  selfTest: () => ["selfTest", "starting", () => post("self_test")],
  retry: () => ["retry", "saving", () => post("clear_demotions")],
  script: () => ["script", "checking", () => downloadScript("script")],
  tritonScript: () => ["script", "checking", () => downloadScript("script?triton_only")],
  switch: (id) => ["gain", "saving", answer(id, true)],
  measure: () => ["gain", "queued", measure],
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
