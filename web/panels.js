// The panel on each of the pack's nodes.
import { app } from "../../scripts/app.js";
import { benchmarkView } from "./benchmark_view.js";
import { element, quiet } from "./elements.js";
import { live } from "./live.js";
import { reportView } from "./report_view.js";
import { selectorView } from "./selector_view.js";
import { chosenBackend, markLists } from "./selector_widgets.js";
import { state } from "./service.js";
import { t } from "./strings.js";
import { lastReport, resultOf } from "./workflows.js";

export const SELECTOR = "AttentionBackendSelect";
const DIAGNOSTICS = "AttentionDiagnostics";
const BENCHMARK = "AttentionBenchmark";

function resultView(node, result, page, actions) {
  const isReport = node.comfyClass === DIAGNOSTICS;
  if (!result || isReport !== "verdict" in result.shown.content) {
    return quiet(t("Run the workflow to see the result here."));
  }
  const when = t("From the run at {0}.", new Date(result.time).toLocaleTimeString());
  if (!isReport) return [quiet(when), benchmarkView(result.shown, page)];
  const isLatest = page && page.content.run.prompt_id === result.shown.content.run.prompt_id;
  if (isLatest) return reportView(page, actions);
  const note = quiet(`${when} ${t("The Attention tab in the sidebar is up to date.")}`);
  return [note, reportView(result.shown)];
}

// Nodes 2.0 keeps the first element that it got for a node id, through an undo and across
// workflows. So a panel shows whichever node has that id now, and not the one that made it.
function inputsFor(maker) {
  const node = app.canvas?.graph?.getNodeById(maker.id);
  const { page, trouble, actions } = state;
  const own = node?.comfyClass === SELECTOR ? lastReport() : node && resultOf(node);
  return [node, own, trouble ? null : page, actions, chosenBackend(node)];
}

function view(node, own, page, actions, backend) {
  if (node?.comfyClass === SELECTOR) {
    return element("div", "ar-status", selectorView(node, backend, own, page));
  }
  const isOurs = [DIAGNOSTICS, BENCHMARK].includes(node?.comfyClass);
  return isOurs && element("div", "ar-result", resultView(node, own, page, actions));
}

function addPanel(node, leastHeight) {
  const panel = live("ar-on-node", () => inputsFor(node), view);
  // Nodes 2.0 leaves the wheel to an element that asks for it, once that has the focus.
  Object.assign(panel, { tabIndex: 0 }).dataset.captureWheel = "true";
  panel.addEventListener("pointerenter", () => {
    const isTyping = document.activeElement?.matches("input, textarea, [contenteditable]");
    if (!isTyping && panel.scrollHeight > panel.clientHeight) panel.focus({ preventScroll: true });
  });
  const frame = element("div", "ar-frame", panel);
  frame.style.minHeight = `${leastHeight - 20}px`;
  const options = {
    serialize: false,
    hideOnZoom: false,
    hideInPanel: true,
    getMinHeight: () => leastHeight,
  };
  node.addDOMWidget("attention_router", "div", frame, options).serialize = false;
}

export function decorate(node) {
  if (node.comfyClass === SELECTOR) {
    markLists(node);
    addPanel(node, 96);
  } else if ([DIAGNOSTICS, BENCHMARK].includes(node.comfyClass)) {
    addPanel(node, 260);
    node.setSize([480, 460]);
  }
}
