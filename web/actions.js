// The buttons that do something on the server. Each shows its progress, and then its result.
import { api } from "../../scripts/api.js";
import { button, element } from "./elements.js";
import { act, post, request, tell } from "./service.js";
import { t } from "./strings.js";

const MEASURING_NODE = "attention-router-measure";
const POLL_MS = 500;

async function downloadScript() {
  const { name, base64, result } = await request("script");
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
    const text = t("Timing the backends ({0} of {1})", value, max);
    if (node === MEASURING_NODE) tell("gain", { kind: "busy", text });
  };
  const output = { [MEASURING_NODE]: { class_type: "AttentionBenchmark", inputs: {} } };
  api.addEventListener("progress", showProgress);
  try {
    const { prompt_id } = await api.queuePrompt(0, { output, workflow: { nodes: [] } });
    if ((await endOf(prompt_id)) !== "success") throw new Error("The timing did not finish.");
  } finally {
    api.removeEventListener("progress", showProgress);
  }
  const { gains } = (await request("page")).content;
  return gains.some(({ id }) => id === "fastest-is-quicker")
    ? "The backends are timed, and a quicker one was found."
    : "The backends are timed. None would save a tenth of this run.";
}

const answer = (id, accept) => () => post("offer", { id, accept });

// Each has a slot for its status, a label, a text for while it is busy, and its work.
const BUTTONS = {
  selfTest: () => ["selfTest", "Run the self-test again", "Starting", () => post("self_test")],
  clear: () => ["clear", "Clear demotions", "Clearing", () => post("clear_demotions")],
  script: () => ["script", "Download the install script", "Checking the install", downloadScript],
  switch: (id) => ["gain", "Switch to fastest", "Saving", answer(id, true)],
  measure: () => ["gain", "Time them now", "Waiting in the queue", measure],
  decline: (id) => ["gain", "Do not suggest this again", "Saving", answer(id, false)],
};

export function actionButton(actions, name, id) {
  const [slot, label, busyText, work] = BUTTONS[name](id);
  const made = button(label, () => act(slot, busyText, work));
  made.disabled = actions[slot]?.kind === "busy";
  return made;
}

export function actionStatus(actions, slot) {
  const status = actions[slot];
  if (!status) return null;
  const line = element("div", `ar-outcome ar-${status.kind}`, t(status.text));
  return Object.assign(line, { role: "status" });
}
