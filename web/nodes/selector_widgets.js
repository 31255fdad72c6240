// Keeps a selector's widgets to what its choice needs. A hidden widget is saved and sent as ever.
import { app } from "../../../scripts/app.js";
import { LIST_KERNELS, choiceLabel, listedBackends, listsKernels } from "./choices.js";
import { lookSoon, watch } from "../core/service.js";
import { t } from "../core/strings.js";

export const SELECTOR = "AttentionBackendSelect";
const FOR_SPARSE = ["error_budget", "keep", "dense_percent"];
const LISTS = {
  backend: (chosen) =>
    listedBackends(chosen).map((name) => [name, choiceLabel(name, name === chosen)]),
  on_unsupported: () => ["fallback", "error"].map((name) => [name, t(`unsupported_${name}`)]),
};

const widgetNamed = (node, name) => node.widgets?.find((widget) => widget.name === name);
const inputNamed = (node, name) => node.inputs.find((input) => input.widget?.name === name);

function nodesHolding(subgraph) {
  const root = subgraph.rootGraph;
  const nodes = [root, ...root.subgraphs.values()].flatMap((graph) => graph.nodes);
  return nodes.filter((node) => node.subgraph === subgraph);
}

// One for each use of the subgraph that the input is promoted from. Null where only a run can tell.
function valuesOf(node, input) {
  const link = node.graph.getLink(input.link);
  if (!link) return [node.getWidgetFromSlot(input)?.value ?? null];
  if (link.originIsIoNode) {
    return nodesHolding(node.graph).flatMap((outer) =>
      valuesOf(outer, outer.inputs[link.origin_slot]),
    );
  }
  const origin = node.graph.getNodeById(link.origin_id);
  return [origin?.type === "PrimitiveNode" ? (origin.widgets?.[0]?.value ?? null) : null];
}

// What would run now, or null if that is not one known backend.
export function chosenBackend(node) {
  if (node?.comfyClass !== SELECTOR || !node.graph) return null;
  const input = inputNamed(node, "backend");
  const values = new Set(input ? valuesOf(node, input) : [widgetNamed(node, "backend")?.value]);
  return values.size === 1 ? [...values][0] : null;
}

// Nodes 2.0 in frontend 1.49 redraws only for a change that is made through the widget's state.
const optionsOf = (widget) => [widget._state?.options, widget.options].filter(Boolean);

function relist(widget) {
  const labels = new Map(LISTS[widget.options.attentionRouterList](widget.value));
  const values = [...labels.keys()];
  const getOptionLabel = (name) => labels.get(name) ?? name;
  const isCurrent = (options) =>
    String(options.values) === String(values) &&
    values.every((name) => options.getOptionLabel?.(name) === labels.get(name));
  const stale = optionsOf(widget).filter((options) => !isCurrent(options));
  for (const options of stale) Object.assign(options, { values, getOptionLabel });
  if (stale.length) app.canvas.setDirty(true, true);
}

function showSparseInputs(node) {
  const mayBeSparse = ["sparse", null].includes(chosenBackend(node));
  for (const widget of node.widgets.filter(({ name }) => FOR_SPARSE.includes(name))) {
    const hidden = !mayBeSparse && !node.graph.getLink(inputNamed(node, widget.name)?.link);
    const stale = [...optionsOf(widget), widget].filter((each) => Boolean(each.hidden) !== hidden);
    for (const each of stale) each.hidden = hidden;
    if (stale.length) app.canvas.setDirty(true, true);
  }
}

// The mark is among the options, since promoting a widget to a subgraph's node copies those.
export function markLists(selector) {
  for (const name of Object.keys(LISTS)) {
    const widget = widgetNamed(selector, name);
    const { callback } = widget;
    widget.options.attentionRouterList = name;
    widget.callback = function (...given) {
      lookSoon();
      return callback?.apply(this, given);
    };
  }
}

export function selectorMenu(node) {
  if (!node.widgets?.some(({ options }) => options?.attentionRouterList === "backend")) return [];
  const callback = () => app.extensionManager.setting.set(LIST_KERNELS, !listsKernels());
  return [{ content: t(listsKernels() ? "listEveryday" : "listKernels"), callback }];
}

// A value also changes by an undo, a link or a subgraph's node, and none of those calls back.
export function followSelectors() {
  watch(() => {
    for (const node of app.canvas?.graph?.nodes ?? []) {
      for (const widget of node.widgets ?? []) {
        if (widget.options?.attentionRouterList) relist(widget);
      }
      if (node.comfyClass === SELECTOR) showSparseInputs(node);
    }
  });
}
