// Shows on each selector what it last really ran, and which backends this machine lacks.
import { api } from "../../scripts/api.js";
import { app } from "../../scripts/app.js";
import { element } from "./elements.js";
import { latest, watch } from "./service.js";
import { t } from "./strings.js";

const lastRan = new Map(); // by workflow id and node id
const redraws = new Set();

function whyLacking(name) {
  const backend = latest?.content.backends.find((row) => row.name === name);
  return backend && !backend.usable ? backend.detail : "";
}

async function noteWhatRan({ calls, run }) {
  const counts = {};
  for (const { decided_by, backend, count } of calls) {
    const selector = decided_by.match(/^selector (?:.*:)?(.+)$/)?.[1];
    if (selector) (counts[selector] ??= {})[backend] = (counts[selector][backend] ?? 0) + count;
  }
  if (!Object.keys(counts).length) return;
  // The prompt may have come from another tab, whose nodes have the same ids.
  const history = await (
    await api.fetchApi(`/history/${encodeURIComponent(run.prompt_id)}`)
  ).json();
  const workflow = history[run.prompt_id]?.prompt[3].extra_pnginfo?.workflow?.id;
  for (const [selector, byBackend] of Object.entries(counts)) {
    const text = Object.entries(byBackend).map(([backend, count]) => `${backend} x ${count}`);
    lastRan.set(`${workflow}/${selector}`, text.join(", "));
  }
}

export function redrawSelectors() {
  for (const redraw of redraws) redraw();
}

watch(async ({ content }) => {
  await noteWhatRan(content);
  redrawSelectors();
});

export function decorateSelector(node, panel) {
  const widget = node.widgets.find(({ name }) => name === "backend");
  widget.options.getOptionLabel = (name) =>
    whyLacking(name) ? `${name} (${whyLacking(name)})` : name;
  const redraw = () => {
    const ran = lastRan.get(`${app.graph.id}/${node.id}`);
    const lacking = whyLacking(widget.value);
    panel.replaceChildren(
      element("div", "", ran ? `${t("Last ran")}: ${ran}` : t("Not run yet")),
      lacking ? element("div", "ar-finding ar-warning", `${widget.value}: ${lacking}`) : "",
    );
  };
  const { callback } = widget;
  const { onConfigure, onRemoved } = node;
  widget.callback = function (...args) {
    callback?.apply(this, args);
    redraw();
  };
  node.onConfigure = function (...args) {
    onConfigure?.apply(this, args);
    redraw();
  };
  node.onRemoved = function (...args) {
    onRemoved?.apply(this, args);
    redraws.delete(redraw);
  };
  redraws.add(redraw);
  redraw();
}
