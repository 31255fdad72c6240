// Use this: gives the open workflow a trial's setting, as one step for Undo.
import { app } from "../../../scripts/app.js";
import { SELECTOR } from "../nodes/selector_widgets.js";
import { request } from "../core/service.js";
import { t, words } from "../core/strings.js";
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

const numbered = (node) => `${node.title} #${node.id}`;

function connect(graph, link, target, slot) {
  if (link.originIsIoNode) {
    graph.inputNode.slots[link.origin_slot].connect(target.inputs[slot], target, link.parentId);
  } else {
    graph.getNodeById(link.origin_id).connect(link.origin_slot, target, slot, link.parentId);
  }
}

// With the id that it had in the trial, since that is in the key of ComfyUI's cache.
function insertSelector(sampler, input, runId) {
  const { graph } = sampler;
  const link = linkInto(sampler, input);
  const selector = window.LiteGraph.createNode(SELECTOR);
  const id = runId.split(":").at(-1);
  const graphs = [app.graph, ...(app.graph.subgraphs?.values() ?? [])];
  if (!graphs.some((each) => each.getNodeById(id))) {
    selector.id = typeof sampler.id === "number" ? Number(id) : id;
  }
  graph.add(selector);
  place(selector, sampler);
  connect(graph, link, selector, 0);
  selector.connect(0, sampler, sampler.findInputSlot(input));
  return selector;
}

function removeSelector(selector) {
  const { graph } = selector;
  const source = linkInto(selector, "value");
  for (const link of selector.outputs[0].links.map((id) => graph.getLink(id))) {
    connect(graph, source, graph.getNodeById(link.target_id), link.target_slot);
  }
  graph.remove(selector);
}

// A seed may be held by a primitive node, or by a widget of a subgraph's own node.
function setSeed({ id, widget, value }) {
  const node = nodeFor(id);
  const link = linkInto(node, widget);
  if (!link) return setWidget(node, widget, value);
  const { graph } = node;
  const [holder, name] = link.originIsIoNode
    ? [nodeFor(id.slice(0, id.lastIndexOf(":"))), graph.inputNode.slots[link.origin_slot].name]
    : [graph.getNodeById(link.origin_id), "value"];
  if (widgetOf(holder, name)) setWidget(holder, name, value);
}

// It throws before it has changed anything, if a node that was not meant would change too.
function applyEdits(edits, prompt) {
  const { widgets, samplers = [], bypass = [], enable = [], remove = [], options } = edits;
  // The instances of a subgraph share their nodes, so all or none of them must be meant.
  const meant = new Set([samplers, bypass, enable, remove, options].flat().map(({ id }) => id));
  const isShared = (node) => Object.keys(prompt).some((x) => nodeFor(x) === node && !meant.has(x));
  const find = ({ id, type }, fits = () => true) => {
    const node = nodeFor(id);
    if (node?.comfyClass === type && fits(node) && !isShared(node)) return node;
    throw new Error(t("cannotEdit", { type }));
  };
  const wired = samplers.map((each) => [find(each, (node) => linkInto(node, each.input)), each]);
  const [patches, unpatched, added] = [bypass, enable, remove].map((x) => x.map((y) => find(y)));
  const loaders = options.map((each) => [find(each, (node) => isFree(node, each.widget)), each]);
  // A muted sampler is not in the prompt, so only the page knows that it shares a selector.
  const isTried = (graph, { target_id }) =>
    wired.some(([sampler]) => sampler === graph.getNodeById(target_id));
  const canBeSet = (node) =>
    node?.comfyClass === SELECTOR &&
    node.mode === ACTIVE &&
    Object.keys(widgets).every((name) => isFree(node, name)) &&
    node.outputs[0].links.every((link) => isTried(node.graph, node.graph.getLink(link)));

  const done = [];
  app.canvas.emitBeforeChange();
  try {
    for (const [sampler, { input, selector: id, new_id }] of new Map(wired)) {
      const own = id && nodeFor(id);
      const selector = canBeSet(own) ? own : insertSelector(sampler, input, new_id);
      for (const [name, value] of Object.entries(widgets)) setWidget(selector, name, value);
      const [label, node] = selector === own ? ["selectorSet", own] : ["selectorAdded", sampler];
      done.push(t(label, { node: numbered(node) }));
    }
    for (const node of patches) {
      node.mode = BYPASSED;
      done.push(t("nodeBypassed", { node: numbered(node) }));
    }
    for (const [node, { widget, value }] of loaders) {
      if (widgetOf(node, widget).value === value) continue;
      setWidget(node, widget, value);
      done.push(t("optionSet", { node: numbered(node), widget, value }));
    }
    for (const node of unpatched) node.mode = ACTIVE;
    new Set(added).forEach(removeSelector);
    edits.seeds?.forEach(setSeed);
  } finally {
    app.canvas.emitAfterChange();
    app.canvas.setDirty(true, true);
  }
  return new Set(done);
}

// Gives what was done, in words. The server refuses a workflow that is not the one that was tried.
export async function useSetting(search, row) {
  const workflow = activeWorkflow();
  const { output: prompt } = await app.graphToPrompt();
  const edits = await request("trials/use", { id: search.id, trial: row.name, prompt });
  if (workflow !== activeWorkflow()) throw new Error(t("otherWorkflowOpen"));
  const done = [words(edits.done), ...applyEdits(edits, prompt)];
  const { output } = await app.graphToPrompt();
  if (edits.seeds?.every(({ id, widget, value }) => output[id].inputs[widget] === value)) {
    done.push(edits.seeds.length > 0 && t("seedsSet"), t("runToSave"));
  }
  return [...done, t("undoPutsBack")].filter(Boolean).join(" ");
}
