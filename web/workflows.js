// Knows which open workflow each prompt came from, since node ids repeat between workflows.
import { api } from "../../scripts/api.js";
import { app } from "../../scripts/app.js";
import { state, update, watch } from "./service.js";

const MOST_PROMPTS = 1000;
const owners = new Map(); // by prompt id
const early = new Map(); // results that came before the answer that names their prompt
const results = new WeakMap(); // by workflow, then by the id that a node ran under
const reports = new WeakMap(); // of each workflow's latest run
let lookedFor = "";
let queueing = 0;

const tabs = () => app.extensionManager.workflow;

export const activeWorkflow = () => tabs().activeWorkflow;
export const lastReport = () => reports.get(activeWorkflow() ?? owners);

// A node in a subgraph runs as "12:4", and one that a node expanded into as "12.0.0.3".
export function nodeFor(runId) {
  const path = runId.split(".")[0].split(":");
  const graph = path.slice(0, -1).reduce((at, id) => at?.getNodeById(id)?.subgraph, app.graph);
  return graph?.getNodeById(path.at(-1));
}

export function resultOf(node) {
  const all = [...(results.get(activeWorkflow() ?? owners) ?? [])];
  return all.findLast(([runId]) => nodeFor(runId) === node)?.[1];
}

function keep(workflow, runId, output, time) {
  const shown = output?.attention_router?.at(-1);
  if (!shown) return;
  if (!results.has(workflow)) results.set(workflow, new Map());
  results.get(workflow).delete(runId);
  results.get(workflow).set(runId, { shown, time });
}

function own(promptId, workflow) {
  owners.set(promptId, workflow);
  if (owners.size > MOST_PROMPTS) owners.delete(owners.keys().next().value);
  for (const result of early.get(promptId) ?? []) keep(workflow, ...result);
}

// For a prompt from another browser tab, or from before a reload.
async function adoptLatest() {
  const history = await (await api.fetchApi("/history?max_items=1")).json();
  for (const [promptId, { prompt, outputs, status }] of Object.entries(history)) {
    const id = prompt[3]?.extra_pnginfo?.workflow?.id;
    const same = tabs().openWorkflows.filter((each) => id && each.activeState?.id === id);
    if (owners.has(promptId) || same.length !== 1) continue;
    own(promptId, same[0]);
    const time = status?.messages?.at(-1)?.[1]?.timestamp ?? Date.now();
    for (const [runId, output] of Object.entries(outputs)) keep(same[0], runId, output, time);
    update();
  }
}

function noteReport() {
  const content = state.page?.content;
  if (!content?.run.prompt_id) return;
  const workflow = owners.get(content.run.prompt_id);
  if (workflow) reports.set(workflow, content);
  const loaded = tabs().openWorkflows.map((each) => each.activeState?.id);
  const key = [content.run.prompt_id, content.times.run, loaded].join();
  if (workflow || queueing || state.isRunning || key === lookedFor) return;
  lookedFor = key;
  adoptLatest().catch((error) => console.warn("Attention Router: no history.", error));
}

export function followPrompts() {
  const { queuePrompt } = api;
  api.queuePrompt = async function (...args) {
    const workflow = activeWorkflow();
    queueing += 1;
    try {
      const answer = await queuePrompt.apply(this, args);
      if (workflow) own(answer.prompt_id, workflow);
      return answer;
    } finally {
      if (!--queueing) early.clear();
      update();
    }
  };
  api.addEventListener("executed", ({ detail: { prompt_id, node, output } }) => {
    if (!output?.attention_router) return;
    const result = [String(node), output, Date.now()];
    if (owners.has(prompt_id)) keep(owners.get(prompt_id), ...result);
    else if (queueing) early.set(prompt_id, [...(early.get(prompt_id) ?? []), result]);
    update();
  });
  watch(noteReport);
}

// Whether the node could be found.
export async function showNode(promptId, runId) {
  const workflow = owners.get(promptId);
  if (!tabs().openWorkflows.includes(workflow)) return false;
  if (workflow !== activeWorkflow()) {
    await app.loadGraphData(workflow.activeState, true, true, workflow);
  }
  const node = nodeFor(runId);
  if (!node) return false;
  if (app.canvas.graph !== node.graph) app.canvas.setGraph(node.graph);
  // Opening a graph restores its view a frame later, which would undo the centring.
  await new Promise((done) => requestAnimationFrame(() => requestAnimationFrame(done)));
  app.canvas.selectItems([node]);
  app.canvas.centerOnNode(node);
  return true;
}
