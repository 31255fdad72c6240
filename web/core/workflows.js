// Knows which open workflow each prompt came from, since node ids repeat between workflows.
import { api } from "../../../scripts/api.js";
import { app } from "../../../scripts/app.js";
import { request, state, update, watch } from "./service.js";

export const HERE = Symbol("the active workflow");
const MOST_PROMPTS = 1000;
const RECENT = 16; // prompts that a new page reads from ComfyUI's history
const STORED = "AttentionRouter.prompts";
// By id. Each has its `workflow` once that is known, and otherwise the `path` and `workflowId` to
// find it by; when it `began`, and whether it `hasEnded`; its report's `page`; its nodes' `results`.
const prompts = new Map();
let queueing = 0;

const tabs = () => app.extensionManager.workflow;
export const activeWorkflow = () => tabs().activeWorkflow;

function promptFor(id) {
  if (!prompts.has(id)) prompts.set(id, { id, results: {} });
  if (prompts.size > MOST_PROMPTS) prompts.delete(prompts.keys().next().value);
  return prompts.get(id);
}

// A tab that has not been shown since a reload has no state yet.
const idOf = (workflow) => workflow.activeState?.id;

// Copies of a workflow share its id, a saved file may have none, and unsaved tabs reuse names.
function findWorkflow({ path, workflowId }) {
  const { openWorkflows } = tabs();
  const fits = (each) => each.isPersisted || !idOf(each) || idOf(each) === workflowId;
  if (path) return openWorkflows.find((each) => each.path === path && fits(each));
  const same = openWorkflows.filter((each) => workflowId && idOf(each) === workflowId);
  return same.length === 1 && !queueing ? same[0] : undefined;
}

const ownerOf = (prompt) => prompt && (prompt.workflow ??= findWorkflow(prompt));

// Those of the workflow on the canvas that have begun, the latest first.
function ownPrompts() {
  const isOwn = (each) => each.began && ownerOf(each) && each.workflow === activeWorkflow();
  return [...prompts.values()].filter(isOwn).sort((a, b) => b.began - a.began);
}

export const lastReport = () => ownPrompts().find(({ page }) => page)?.page;
export const isRunningHere = () => state.isRunning && ownPrompts().some((each) => !each.hasEnded);

export function mayBeActive(promptId) {
  const workflow = ownerOf(prompts.get(promptId));
  return workflow ? workflow === activeWorkflow() : queueing > 0;
}

// Where a run was queued: HERE, in the workflow on the canvas; in another, by its name; or "".
export function originOf({ prompt_id }) {
  const workflow = ownerOf(prompts.get(prompt_id));
  if (!prompt_id || workflow === activeWorkflow()) return HERE;
  return workflow?.filename ?? "";
}

// It takes a display id, which is "12:4" for a node in a subgraph.
export function nodeFor(runId) {
  const path = runId.split(":");
  const graph = path.slice(0, -1).reduce((at, id) => at?.getNodeById(id)?.subgraph, app.graph);
  return graph?.getNodeById(path.at(-1));
}

export function resultOf(node) {
  const all = ownPrompts().flatMap(({ results }) => Object.entries(results));
  return all.find(([runId]) => nodeFor(runId) === node)?.[1];
}

function keep(prompt, runId, output, time) {
  const shown = output?.attention_router?.at(-1);
  // Attention Diagnostics shows the server's present report, and not its own result.
  if (shown && !shown.content.verdict) prompt.results[runId] = { shown, time };
}

// Reports and results are large, so each workflow keeps only its latest.
function dropReplaced() {
  const seen = new Map();
  const begun = [...prompts.values()].filter(({ began }) => began);
  for (const prompt of begun.sort((a, b) => b.began - a.began)) {
    const owner = prompt.workflow ?? prompt.path ?? prompt.workflowId;
    const later = seen.get(owner) ?? { results: {} };
    if (later.page) delete prompt.page;
    for (const runId of Object.keys(later.results)) delete prompt.results[runId];
    seen.set(owner, {
      page: later.page ?? prompt.page,
      results: { ...later.results, ...prompt.results },
    });
  }
}

// For prompts that this page did not hear of: another browser tab's, or those before it loaded.
async function readHistory(count) {
  const history = await (await api.fetchApi(`/history?max_items=${count}`)).json();
  for (const [id, { prompt: queued, outputs, status, meta }] of Object.entries(history)) {
    const [began, time] = [0, -1].map((place) => status?.messages?.at(place)?.[1]?.timestamp);
    const prompt = Object.assign(promptFor(id), { hasEnded: true });
    prompt.began = began ?? prompt.began; // by the server's clock
    prompt.workflowId ??= queued[3]?.extra_pnginfo?.workflow?.id;
    for (const [runId, output] of Object.entries(outputs)) {
      keep(prompt, meta?.[runId]?.display_node ?? runId, output, time);
    }
  }
  dropReplaced();
  update();
}

let noted = null;

function noteReport() {
  const run = state.page?.content.run;
  if (!run?.prompt_id || state.page === noted) return;
  noted = state.page;
  const prompt = Object.assign(promptFor(run.prompt_id), { page: state.page });
  prompt.began ??= Date.now();
  prompt.workflowId ??= run.workflow_id;
  dropReplaced();
}

// Only the browser tab that queued a prompt hears of its results and its end.
function readUnheard() {
  const unheard = [...prompts.values()].filter((each) => each.began && !each.hasEnded);
  const isIdle = !state.isRunning && state.page && state.page.content.run.status !== "running";
  if (!unheard.length || !isIdle) return;
  for (const prompt of unheard) prompt.hasEnded = true;
  readHistory(Math.min(unheard.length, RECENT)).catch(console.warn);
}

// The next prompt in the queue may start before the page has heard how this workflow's ended.
async function catchUp() {
  const [prompt] = ownPrompts();
  const isFinal = prompt?.page && prompt.page.content.run.status !== "running";
  if (!prompt?.hasEnded || prompt.isAsked || isFinal || state.trouble) return;
  prompt.isAsked = true;
  const page = await request(`page?prompt_id=${encodeURIComponent(prompt.id)}`).catch(() => null);
  prompt.page = page?.content.run.prompt_id === prompt.id ? page : undefined;
  update();
}

// By now each workflow has the path under which a reload opens it again.
function store() {
  const isOpen = (prompt) => tabs().openWorkflows.includes(ownerOf(prompt));
  const kept = [...prompts.values()].filter(isOpen).map(({ workflow, ...prompt }) => ({
    ...prompt,
    path: workflow.path,
    workflowId: idOf(workflow) ?? prompt.workflowId,
    page: undefined,
    isAsked: false,
  }));
  sessionStorage.setItem(STORED, JSON.stringify(kept));
}

export function followPrompts() {
  const { queuePrompt } = api;
  api.queuePrompt = async function (...args) {
    const workflow = activeWorkflow();
    queueing += 1;
    try {
      const answer = await queuePrompt.apply(this, args);
      if (args[1]?.workflow?.nodes?.length) promptFor(answer.prompt_id).workflow = workflow;
      return answer;
    } finally {
      queueing -= 1;
      update();
    }
  };
  const on = (events, note) => {
    const listener = ({ detail }) => {
      note(promptFor(detail.prompt_id), detail);
      update();
    };
    for (const event of events) api.addEventListener(event, listener);
  };
  on(["execution_start"], (prompt, { timestamp }) => {
    Object.assign(prompt, { began: timestamp, hasEnded: false });
    state.isRunning = true; // the status may come later
  });
  on(["executed", "attention_router.failed"], (prompt, { node, display_node, output }) =>
    keep(prompt, display_node ?? node, output, Date.now()),
  );
  on(["execution_success", "execution_error", "execution_interrupted"], (prompt) => {
    prompt.hasEnded = true;
    dropReplaced();
  });
  watch(noteReport);
  watch(catchUp);
  watch(readUnheard);
  window.addEventListener("pagehide", store);
  for (const each of JSON.parse(sessionStorage.getItem(STORED) ?? "[]")) prompts.set(each.id, each);
  readHistory(RECENT).catch(console.warn);
}

// Whether the node could be found.
export async function showNode(promptId, runId) {
  const workflow = ownerOf(prompts.get(promptId));
  if (!tabs().openWorkflows.includes(workflow)) return false;
  if (workflow !== activeWorkflow()) {
    if (!workflow.isLoaded) await workflow.load();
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
