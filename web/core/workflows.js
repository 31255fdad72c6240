// Knows which open workflow each prompt came from, since node ids repeat between workflows.
import { api } from "../../../scripts/api.js";
import { app } from "../../../scripts/app.js";
import { request, state, update, watch } from "./service.js";

export const HERE = Symbol("the active workflow");
const MOST_PROMPTS = 1000;
const owners = new Map(); // by prompt id
const early = new Map(); // results that came before the answer that names their prompt
const results = new WeakMap(); // by workflow, then by the id that a node ran under
const runs = new WeakMap(); // each workflow's latest report, and the latest prompt to end
let lookedFor = "";
let queueing = 0;
let noted = null;
let unseen = false; // a prompt was adopted, so its nodes' results went elsewhere

const tabs = () => app.extensionManager.workflow;

export const activeWorkflow = () => tabs().activeWorkflow;
export const lastReport = () => runs.get(activeWorkflow() ?? owners)?.page;
export const mayBeActive = (promptId) =>
  owners.has(promptId) ? owners.get(promptId) === activeWorkflow() : queueing > 0;

// Where a run was queued: HERE, in the workflow on the canvas; in another, by its name; or "".
export function originOf({ prompt_id }) {
  const workflow = owners.get(prompt_id);
  if (!prompt_id || workflow === activeWorkflow()) return HERE;
  return tabs().openWorkflows.includes(workflow) ? workflow.filename : "";
}

// It takes a display id, which is "12:4" for a node in a subgraph.
export function nodeFor(runId) {
  const path = runId.split(":");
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

function onlyOneWithId(id) {
  const same = tabs().openWorkflows.filter((each) => id && each.activeState?.id === id);
  return same.length === 1 ? same[0] : undefined;
}

function own(promptId, workflow) {
  owners.set(promptId, workflow);
  if (owners.size > MOST_PROMPTS) owners.delete(owners.keys().next().value);
  for (const result of early.get(promptId) ?? []) keep(workflow, ...result);
}

// For a prompt from another browser tab, or from before a reload.
async function adoptLatest() {
  const history = await (await api.fetchApi("/history?max_items=1")).json();
  for (const [promptId, { prompt, outputs, status, meta }] of Object.entries(history)) {
    const workflow = owners.get(promptId) ?? onlyOneWithId(prompt[3]?.extra_pnginfo?.workflow?.id);
    if (!workflow) continue;
    own(promptId, workflow);
    const time = status?.messages?.at(-1)?.[1]?.timestamp ?? Date.now();
    for (const [runId, output] of Object.entries(outputs)) {
      keep(workflow, meta?.[runId]?.display_node ?? runId, output, time);
    }
    update();
  }
}

function noteReport() {
  const run = state.page?.content.run;
  if (!run?.prompt_id) return;
  const adopted = !owners.has(run.prompt_id) && !queueing && onlyOneWithId(run.workflow_id);
  if (adopted) {
    own(run.prompt_id, adopted);
    unseen = true;
  }
  const workflow = owners.get(run.prompt_id);
  if (workflow && state.page !== noted) {
    noted = state.page;
    runs.set(workflow, { ...runs.get(workflow), page: state.page });
  }
  const loaded = tabs().openWorkflows.map((each) => each.activeState?.id);
  const key = [run.prompt_id, loaded].join();
  if ((workflow && !unseen) || queueing || state.isRunning || key === lookedFor) return;
  lookedFor = key;
  unseen = false;
  adoptLatest().catch((error) => console.warn("Attention Router: no history.", error));
}

// The next prompt in the queue may start before the page has heard how this workflow's ended.
async function catchUp() {
  const run = runs.get(activeWorkflow() ?? owners);
  const shown = run?.page?.content.run;
  const isFinal = shown?.prompt_id === run?.promptId && shown?.status !== "running";
  if (!run?.promptId || run.isAsked || isFinal || state.trouble) return;
  run.isAsked = true;
  const page = await request(`page?prompt_id=${encodeURIComponent(run.promptId)}`).catch(
    () => null,
  );
  if (page?.content.run.prompt_id === run.promptId) run.page = page;
  else if (shown?.status === "running") run.page = undefined; // ComfyUI has forgotten it
}

function noteEnd({ detail: { prompt_id } }) {
  const workflow = owners.get(prompt_id);
  if (!workflow) return;
  runs.set(workflow, { page: runs.get(workflow)?.page, promptId: prompt_id });
}

export function followPrompts() {
  const { queuePrompt } = api;
  api.queuePrompt = async function (...args) {
    const workflow = activeWorkflow();
    queueing += 1;
    try {
      const answer = await queuePrompt.apply(this, args);
      // The page's own timing prompt belongs to no workflow.
      if (workflow && args[1]?.workflow?.nodes?.length) own(answer.prompt_id, workflow);
      return answer;
    } finally {
      if (!--queueing) early.clear();
      update();
    }
  };
  const noteResult = ({ detail: { prompt_id, node, display_node, output } }) => {
    if (!output?.attention_router) return;
    const result = [String(display_node ?? node), output, Date.now()];
    if (owners.has(prompt_id)) keep(owners.get(prompt_id), ...result);
    else if (queueing) early.set(prompt_id, [...(early.get(prompt_id) ?? []), result]);
    update();
  };
  api.addEventListener("executed", noteResult);
  api.addEventListener("attention_router.failed", noteResult);
  for (const ending of ["execution_success", "execution_error", "execution_interrupted"]) {
    api.addEventListener(ending, noteEnd);
  }
  watch(noteReport);
  watch(catchUp);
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
