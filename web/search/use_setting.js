// Use this: gives the open workflow a trial's setting, as one step for Undo.
import { app } from "../../../scripts/app.js";
import { SELECTOR } from "../nodes/selector_widgets.js";
import { request } from "../core/service.js";
import { t } from "../core/strings.js";
import { activeWorkflow, nodeFor } from "../core/workflows.js";

const [ACTIVE, BYPASSED] = [0, 4];
const GAP = 50;

const linkInto = (node, name) =>
  node.graph.getLink(node.inputs.find((input) => input.name === name)?.link);
const widgetOf = (node, name) => node.widgets?.find((widget) => widget.name === name);
const isFree = (node, name) => widgetOf(node, name) && !linkInto(node, name);

function setWidget(node, name, value) {
  const widget = widgetOf(node, name);
  widget.value = value;
  widget.callback?.(value, app.canvas, node);
}

// Left of its sampler, and as near as there is room.
function place(selector, sampler) {
  const [width, height] = selector.size;
  const others = sampler.graph.nodes.filter((node) => node !== selector);
  const x = sampler.pos[0] - width - GAP;
  let y = sampler.pos[1];
  const covers = ({ pos, size }) =>
    pos[0] < x + width &&
    x < pos[0] + size[0] &&
    pos[1] - GAP < y + height &&
    y - GAP < pos[1] + size[1];
  while (others.some(covers)) y -= GAP;
  selector.pos = [x, y];
}

function insertSelector(sampler, input) {
  const { graph } = sampler;
  const link = linkInto(sampler, input);
  const selector = window.LiteGraph.createNode(SELECTOR);
  graph.add(selector);
  place(selector, sampler);
  if (link.originIsIoNode) {
    graph.inputNode.slots[link.origin_slot].connect(selector.inputs[0], selector, link.parentId);
  } else {
    graph.getNodeById(link.origin_id).connect(link.origin_slot, selector, 0, link.parentId);
  }
  selector.connect(0, sampler, sampler.findInputSlot(input));
  return selector;
}

// Gives what was done, in words. It throws before it has changed anything, if the workflow is no
// longer the one that was tried, or if a node that was not tried would change too.
export async function useSetting(search, row) {
  const workflow = activeWorkflow();
  const requireSame = () => {
    const isOther = search.workflow_id && app.graph.id !== search.workflow_id;
    if (isOther || workflow !== activeWorkflow()) throw new Error(t("otherWorkflowOpen"));
  };
  requireSame();
  const { output: prompt } = await app.graphToPrompt();
  const asked = { id: search.id, trial: row.name, prompt };
  const { widgets, samplers, bypass, options, done } = await request("trials/use", asked);
  requireSame();

  // The instances of a subgraph share their nodes, so all or none of them must be meant.
  const meant = new Set([...samplers, ...bypass, ...options].map(({ id }) => id));
  const isShared = (node) => Object.keys(prompt).some((x) => nodeFor(x) === node && !meant.has(x));
  const find = ({ id, type }, fits = () => true) => {
    const node = nodeFor(id);
    if (node?.comfyClass === type && fits(node) && !isShared(node)) return node;
    throw new Error(t("cannotEdit", { type }));
  };
  const wired = samplers.map((each) => [find(each, (node) => linkInto(node, each.input)), each]);
  const patches = bypass.map((each) => find(each));
  const loaders = options.map((each) => [find(each, (node) => isFree(node, each.widget)), each]);
  // A muted sampler is not in the prompt, so only the page knows that it shares a selector.
  const isTried = (graph, { target_id }) =>
    wired.some(([sampler]) => sampler === graph.getNodeById(target_id));
  const canBeSet = (node) =>
    node?.comfyClass === SELECTOR &&
    node.mode === ACTIVE &&
    Object.keys(widgets).every((name) => isFree(node, name)) &&
    node.outputs[0].links.every((link) => isTried(node.graph, node.graph.getLink(link)));

  app.canvas.emitBeforeChange();
  try {
    for (const [sampler, { input, selector: id }] of wired) {
      const own = id && nodeFor(id);
      const selector = canBeSet(own) ? own : insertSelector(sampler, input);
      for (const [name, value] of Object.entries(widgets)) setWidget(selector, name, value);
    }
    for (const node of patches) node.mode = BYPASSED;
    for (const [node, { widget, value }] of loaders) setWidget(node, widget, value);
  } finally {
    app.canvas.emitAfterChange();
    app.canvas.setDirty(true, true);
  }
  return done;
}
