// The text that explains a wait on the running node. ComfyUI would neither translate nor remove it.
import { api } from "../../scripts/api.js";
import { app } from "../../scripts/app.js";
import { t } from "./strings.js";

const WIDGET = "$$node-text-preview";
const WAITS = [
  [/^Self-testing (\w+) \(once for this install\)$/, "Self-testing {0} (once for this install)"],
  [/^Compiling (\w+) for .* \(once for this install\)$/, "Compiling {0} (once for this install)"],
  [
    /^Timing ([\w ]+) \((\d+) of (\d+)\) on .*, once for this GPU$/,
    "Timing {0} ({1} of {2}), once for this GPU",
  ],
];
const waiting = new Map(); // each node that shows a wait, with its widget

function removeOurs() {
  for (const [node, widget] of waiting) {
    if (!node.widgets.includes(widget)) continue;
    widget.onRemove?.();
    node.widgets.splice(node.widgets.indexOf(widget), 1);
    node.setDirtyCanvas(true);
  }
  waiting.clear();
}

function reword(text) {
  const [pattern, sentence] = WAITS.find(([each]) => each.test(text)) ?? [];
  if (!pattern) return;
  for (const node of app.canvas.graph.nodes) {
    const widget = node.widgets?.find(({ name, value }) => name === WIDGET && value === text);
    if (!widget) continue;
    widget.value = t(sentence, ...pattern.exec(text).slice(1));
    waiting.set(node, widget);
  }
}

export function followWaits() {
  api.addEventListener("progress_text", ({ detail: { text } }) =>
    // After ComfyUI's own listener has made the widget.
    queueMicrotask(() => (text ? reword(text) : removeOurs())),
  );
}
