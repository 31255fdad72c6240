// The panel on each of the pack's nodes.
import { app } from "../../../scripts/app.js";
import { dock } from "../report/actions.js";
import { benchmarkView } from "../report/benchmark_view.js";
import { element, quiet } from "../core/elements.js";
import { live } from "../core/live.js";
import { machineView, reportView } from "../report/report_view.js";
import { selectorView } from "./selector_view.js";
import { SELECTOR, chosenBackend, markLists } from "./selector_widgets.js";
import { state } from "../core/service.js";
import { t, words } from "../core/strings.js";
import { HERE, lastReport, originOf, resultOf } from "../core/workflows.js";

const DIAGNOSTICS = "AttentionDiagnostics";
const BENCHMARK = "AttentionBenchmark";
const COMPARE = "AttentionCompare";

const fromRunAt = ({ time }) => t("fromRunAt", { time: new Date(time).toLocaleTimeString() });

// It follows its own workflow's last run, even one that ended before it reached this node.
function diagnosticsView(result, own, page, actions) {
  const run = page?.content.run;
  const isOwn = run?.prompt_id && originOf(run) === HERE;
  const wasAsked = run && result?.shown.content.run.prompt_id === run.prompt_id;
  const record = result?.shown.content.run.is_earlier ? result.shown : (own ?? result?.shown);
  const shown = isOwn || wasAsked ? page : record;
  if (!shown) return quiet(t("runToSee"));
  const origin = originOf(shown.content.run);
  const offered = shown === page ? actions : null;
  return [
    shown !== page && quiet(shown === own ? t("earlierRun") : fromRunAt(result)),
    origin === HERE ? reportView(shown, offered) : machineView(shown, offered, origin),
  ];
}

function resultView(node, kept, own, page, actions) {
  const isReport = node.comfyClass === DIAGNOSTICS;
  const result = kept && isReport === "verdict" in kept.shown.content ? kept : undefined;
  if (isReport) return diagnosticsView(result, own, page, actions);
  if (!result) return quiet(t("runToSee"));
  return [quiet(fromRunAt(result)), benchmarkView(result.shown, page)];
}

function compareView(result) {
  if (!result) return element("div", "ar-status", quiet(t("runToSee")));
  const { content, sentence, picture: src } = result.shown;
  const tone = content.non_finite || content.has_failed ? " ar-finding ar-error" : "";
  const picture = src && Object.assign(element("img"), { src, alt: t("comparePicture") });
  return element("div", `ar-status${tone}`, words(sentence), picture, quiet(fromRunAt(result)));
}

// Nodes 2.0 keeps the first element that it got for a node id, through an undo and across
// workflows. So a panel shows whichever node has that id now, and not the one that made it.
function inputsFor(maker) {
  const node = app.canvas?.graph?.getNodeById(maker.id);
  const { page, trouble, actions } = state;
  return [node, node && resultOf(node), lastReport(), page, trouble, actions, chosenBackend(node)];
}

function view(node, result, own, page, trouble, actions, backend) {
  if (node?.comfyClass === SELECTOR) {
    return element("div", "ar-status", selectorView(node, backend, own, page));
  }
  if (node?.comfyClass === COMPARE) return compareView(result);
  if (![DIAGNOSTICS, BENCHMARK].includes(node?.comfyClass)) return null;
  const shown = resultView(node, result, own, page, trouble ? null : actions);
  return element("div", "ar-result", shown, node.comfyClass === DIAGNOSTICS && dock(actions));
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
