// The text that explains a wait on the running node. ComfyUI draws it, but would never remove it.
import { api } from "../../../scripts/api.js";
import { app } from "../../../scripts/app.js";
import { words } from "../core/strings.js";
import { mayBeActive } from "../core/workflows.js";

const WIDGET = "$$node-text-preview";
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

function show(nodeId, text) {
  api.dispatchCustomEvent("progress_text", { nodeId, text });
  for (const node of app.canvas.graph.nodes) {
    const widget = node.widgets?.find(({ name, value }) => name === WIDGET && value === text);
    if (widget) waiting.set(node, widget);
  }
}

export function followWaits() {
  api.addEventListener("attention_router.wait", ({ detail: { prompt_id, node_id, text } }) => {
    if (!text) removeOurs();
    else if (mayBeActive(prompt_id)) show(node_id, words(text));
  });
}
