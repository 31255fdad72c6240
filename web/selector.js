// Shows on each selector what it last really ran, and which backends this machine lacks.
import { api } from "../../scripts/api.js";
import { app } from "../../scripts/app.js";
import { element } from "./elements.js";
import { latest, watch } from "./service.js";
import { t } from "./strings.js";

const statuses = new Map(); // by workflow id and node id
const redraws = new Set();

function whyLacking(name) {
  const backend = latest?.content.backends.find((row) => row.name === name);
  return backend && !backend.usable ? backend.detail : "";
}

// A selector in a subgraph is "selector 12:4", and its findings go on with ":" and a node's id.
const shortId = (id) => id.split(":").at(-1);

function statusOf(id, { calls, findings }) {
  const counts = {};
  for (const { decided_by, backend, count } of calls) {
    if (decided_by === `selector ${id}`) counts[backend] = (counts[backend] ?? 0) + count;
  }
  const isAbout = (finding) =>
    finding.id.replace(/^selector-\w+:/, "").startsWith(`selector ${id}:`);
  const ran = Object.entries(counts).map(([backend, count]) => `${backend} x ${count}`);
  return { ran: ran.join(", "), notes: findings.filter(isAbout) };
}

async function noteWhatRan(content) {
  const { prompt_id } = content.run;
  if (!prompt_id) return;
  // The prompt may have come from another tab, whose nodes have the same ids.
  const history = await (await api.fetchApi(`/history/${encodeURIComponent(prompt_id)}`)).json();
  const [, , nodes = {}, extra] = history[prompt_id]?.prompt ?? [];
  for (const [id, { class_type }] of Object.entries(nodes)) {
    if (class_type !== "AttentionBackendSelect") continue;
    statuses.set(`${extra.extra_pnginfo?.workflow?.id}/${shortId(id)}`, statusOf(id, content));
  }
}

function ranText(status) {
  if (!status) return t("Not run yet");
  if (status.ran) return `${t("Last ran")}: ${status.ran}`;
  return status.notes.length ? "" : t("No attention ran under it last time.");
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
    const status = statuses.get(`${app.graph.id}/${node.id}`);
    const lacking = whyLacking(widget.value);
    panel.replaceChildren(
      element("div", "", ranText(status)),
      ...(status?.notes ?? []).map(({ severity, summary }) =>
        element("div", `ar-finding ar-${severity}`, summary),
      ),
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
