// The panel on each of the pack's nodes.
import { app } from "../../../scripts/app.js";
import { dock } from "../report/actions.js";
import { benchmarkView } from "../report/benchmark_view.js";
import { element, quiet } from "../core/elements.js";
import { live } from "../core/live.js";
import { reportView } from "../report/report_view.js";
import { selectorView } from "./selector_view.js";
import { SELECTOR, chosenBackend, markLists } from "./selector_widgets.js";
import { state } from "../core/service.js";
import { t, words } from "../core/strings.js";
import { HERE, isRunningHere, lastReport, originOf, resultOf } from "../core/workflows.js";

const DIAGNOSTICS = "AttentionDiagnostics";
const BENCHMARK = "AttentionBenchmark";
const COMPARE = "AttentionCompare";

// Once another workflow has run, it keeps to the last run of its own, if that had anything to tell.
function diagnosticsView(own, page, trouble, actions) {
  if (!page) return quiet(trouble || t("checking"));
  const origin = originOf(page.content.run);
  const hasOwn = own && (own.content.nodes.length > 0 || own.content.run.status !== "finished");
  if (origin !== HERE && hasOwn) return [quiet(t("earlierRun")), reportView(own, null, HERE)];
  return [reportView(page, trouble ? null : actions, origin, trouble), dock(actions)];
}

// Says how fresh a node's result is.
function ageView(result, isRunning) {
  if (isRunning) return element("div", "ar-outcome ar-busy", t("running"));
  if (!result) return quiet(t("runToSee"));
  return quiet(t("fromRunAt", { time: new Date(result.time).toLocaleTimeString() }));
}

function compareView({ content, sentence, picture: src }) {
  const tone = content.non_finite || content.has_failed ? "ar-finding ar-error" : "";
  const picture = src && Object.assign(element("img"), { src, alt: t("comparePicture") });
  return element("div", tone, words(sentence), picture);
}

// Nodes 2.0 keeps the first element that it got for a node id, through an undo and across
// workflows. So a panel shows whichever node has that id now, and not the one that made it.
function inputsFor(maker) {
  const node = app.canvas?.graph?.getNodeById(maker.id);
  const { page, trouble, actions } = state;
  const run = page?.content.run ?? {};
  const ofRun = [node && resultOf(node), lastReport(), isRunningHere(), originOf(run)];
  return [node, chosenBackend(node), page, trouble, actions, ...ofRun];
}

function view(node, backend, page, trouble, actions, kept, own, isRunning) {
  const kind = node?.comfyClass;
  if (kind === SELECTOR) return element("div", "ar-status", selectorView(node, backend, own, page));
  if (kind === DIAGNOSTICS) {
    return element("div", "ar-result", diagnosticsView(own, page, trouble, actions));
  }
  // Another kind of node may have had its id.
  const result = Boolean(kept?.shown.content.shapes) === (kind === BENCHMARK) ? kept : undefined;
  const age = ageView(result, isRunning);
  if (kind === COMPARE)
    return element("div", "ar-status", result && compareView(result.shown), age);
  const charts = kind === BENCHMARK && result && benchmarkView(result.shown, page);
  return kind === BENCHMARK && element("div", "ar-result", age, charts);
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
    node.setSize([310, node.computeSize()[1]]); // room for a name beside its label
  } else if (node.comfyClass === COMPARE) {
    addPanel(node, 200);
    node.setSize([420, node.computeSize()[1]]);
  } else if ([DIAGNOSTICS, BENCHMARK].includes(node.comfyClass)) {
    addPanel(node, 260);
    node.setSize([480, 460]);
  }
}
