// The window of Find the fastest setting: first what it will run, and then what came of it.
import { app } from "../../../scripts/app.js";
import { bar, button, copyButton, element, picker, primary, quiet } from "../core/elements.js";
import { live } from "../core/live.js";
import { refresh, request, state, update, watch } from "../core/service.js";
import { duration, language, t, words } from "../core/strings.js";
import { activeWorkflow } from "../core/workflows.js";
import { toast } from "../report/toasts.js";
import { planView } from "./plan.js";
import { isBusy, showSearch } from "./service.js";
import { resultTable } from "./table.js";
import { useSetting } from "./use_setting.js";
import { WipeViewer } from "./wipe_viewer.js";

const dialog = element("dialog", "ar-dialog");
const viewer = new WipeViewer((name) => change({ viewed: name }));
// `step` is "checking", "plan" or "result". It is replaced, never changed.
let shown = { step: "result" };

const note = (severity, text) => element("div", `ar-finding ar-${severity}`, words(text));
const verdict = (tone, ...text) => element("div", `ar-verdict ar-${tone}`, text);
const buttons = (...each) => element("div", "ar-buttons", each);
const nameOf = ({ name }) => name || t("unnamedWorkflow");
const currentPrompt = async () => (await app.graphToPrompt()).output;

function change(changes) {
  shown = { ...shown, trouble: "", ...changes };
  update();
}

const trying =
  (work) =>
  async (...given) => {
    try {
      await work(...given);
    } catch (error) {
      change({ trouble: error.message });
    }
  };

function open(changes) {
  change(changes);
  if (dialog.open) return;
  document.body.appendChild(dialog).showModal();
  update(); // the viewer draws only in an open window
}

const plan = trying(async () => {
  open({ step: "checking" });
  // Unlike queueing, this leaves the seeds as they are.
  const { output, workflow } = await app.graphToPrompt();
  const sent = { prompt: output, workflow, name: activeWorkflow()?.filename ?? "" };
  change({ step: "plan", sent, plan: await request("trials/plan", sent), leftOut: [], byHand: [] });
});

// It also asks whether the result holds for the open workflow, which the window keeps as it is.
const showResult = trying(async (wanted) => {
  const id = await showSearch(wanted);
  const check = id && request("trials/check", { id, prompt: await currentPrompt() });
  const fit = await check?.catch((error) => ({ changed: error.message }));
  open({ step: "result", viewed: null, fit: { ...fit, id } });
});

const fitOf = ({ id }) => (shown.fit?.id === id ? shown.fit : {});

// Once the workflow has another setting, the first row is no longer "as it is now".
function retitled(search) {
  const { changed, in_use = "now" } = fitOf(search);
  const [first, ...others] = search.rows;
  const isPast = !changed && in_use !== "now";
  return isPast ? { ...search, rows: [{ ...first, title: t("asItWas") }, ...others] } : search;
}

function planStep(now) {
  const { sent, leftOut, byHand } = now;
  const choose = trying(async (leave_out) => {
    change({ plan: await request("trials/plan", { ...sent, leave_out }), leftOut: leave_out });
  });
  const chooseTrials = (names, name) => {
    change({ byHand: names });
    dialog.querySelector(`input[name=${name}]`).focus();
  };
  const begin = trying(async (made) => {
    made.disabled = true;
    const body = { ...sent, leave_out: leftOut, ...(byHand.length && { trials: byHand }) };
    await showResult((await request("searches", body)).id);
  });
  const start = primary("startSearch", begin);
  start.hidden = !now.plan.expected.length && !byHand.length;
  return [planView(now, choose, chooseTrials), buttons(start)];
}

const progressLine = () =>
  live(
    "ar-progress",
    () => [state.searchProgress],
    (progress) =>
      progress && [
        Object.assign(element("div", "", words(progress.text)), { role: "status" }),
        "share" in progress && bar(progress.share),
        progress.seconds_left && quiet(t("timeLeft", { time: duration(progress.seconds_left) })),
      ],
  );

function viewedRow(search) {
  const rows = search?.rows.filter(({ footage }) => Object.keys(footage).length > 0) ?? [];
  const changes = rows.filter(({ name }) => name !== "now");
  const named = (wanted, among) => among.find(({ name }) => name === wanted);
  const quickest = changes.toSorted((a, b) => a.seconds - b.seconds)[0];
  const advised = named(search?.first_answer?.trial ?? search?.recommended, changes);
  return named(shown.viewed, rows) ?? advised ?? quickest ?? rows[0];
}

function actionsOf(search) {
  const post = (action, body = {}) => request(`searches/${search.id}/${action}`, body);
  // The user's next run should not wait for trials that they no longer need.
  const finish = async (tone, text) => {
    if (isBusy(search)) await post("cancel");
    dialog.close();
    toast(tone, text);
  };
  return {
    view: ({ name }) => change({ viewed: name }),
    use: trying(async (row) => finish("ok", await useSetting(search, row))),
    remember: trying(async ({ name }) => {
      const asked = { id: search.id, trial: name };
      if (!fitOf(search).changed) asked.prompt = await currentPrompt();
      const { tone, done } = await request("trials/remember", asked);
      refresh();
      await finish(tone, words(done));
    }),
    render: trying(({ name }) => post("trials", { trials: [name] })),
    cancel: trying(() => post("cancel")),
    discard: trying(async () => {
      await post("discard");
      await showResult("");
    }),
  };
}

function resultsPicker(search, searches) {
  const when = { dateStyle: "short", timeStyle: "short" };
  const choices = searches.map((each) => [
    each.id,
    `${nameOf(each)} · ${new Date(each.started * 1000).toLocaleString(language(), when)}`,
  ]);
  return picker("keptResults", choices, search.id, showResult);
}

function resultStep(search, searches) {
  const fit = fitOf(search);
  const actions = actionsOf(search);
  const cause = fit.changed ?? search.out_of_date;
  const { first_answer: first, reason } = search;
  const tone = search.recommended ? "ok" : "warning";
  return [
    resultsPicker(search, searches),
    cause && verdict("warning", t("outOfDate", { name: nameOf(search), cause })),
    isBusy(search) && progressLine(),
    search.state === "cancelled" && note("info", t("searchCancelled")),
    first && !cause && verdict("info", words(first.text), " ", t("takeItNow")),
    reason && (cause ? quiet(words(reason)) : verdict(tone, words(reason), " ", t("eyeDecides"))),
    search.notes.map(({ severity, text }) => note(severity, text)),
    resultTable(search, viewedRow(search), { ...fit, isStale: Boolean(cause) }, actions),
    quiet(t("tableSmallPrint")),
    isBusy(search)
      ? buttons(button("cancelSearch", actions.cancel))
      : buttons(
          copyButton("copyMarkdown", search.markdown),
          button("searchAgain", plan),
          button("discardSearch", actions.discard),
        ),
  ];
}

function dialogView(now, search, searches) {
  const bodies = {
    checking: () => !now.trouble && element("div", "ar-outcome ar-busy", t("readingWorkflow")),
    plan: () => planStep(now),
    result: () => (search ? resultStep(retitled(search), searches) : quiet(t("searchGone"))),
  };
  const close = button("close", () => dialog.close());
  return [
    element("div", "ar-spread", element("h3", "", t("findFastest")), close),
    now.trouble && note("error", now.trouble),
    bodies[now.step](),
  ];
}

// The search that is running, or else the open workflow's latest, or else the latest of all.
function showFitting() {
  const isOwn = ({ name }) => name === activeWorkflow()?.filename;
  return showResult((state.searches.findLast(isBusy) ?? state.searches.find(isOwn))?.id ?? "");
}

// For the Attention tab.
export const searchBlock = () =>
  live(
    "ar-search-block",
    () => [isBusy(state.search), state.searches.length > 0],
    (isRunning, hasResults) =>
      isRunning
        ? [progressLine(), buttons(button("showProgress", showFitting))]
        : buttons(primary("findFastest", plan), hasResults && button("showResult", showFitting)),
  );

export function addSearchDialog() {
  dialog.append(
    live("ar-search", () => [shown, state.search, state.searches], dialogView),
    viewer,
  );
  dialog.addEventListener("keydown", (event) => event.stopPropagation()); // ComfyUI's shortcuts
  dialog.addEventListener("close", () => {
    if (!dialog.open) dialog.remove();
    update();
  });
  let before = null;
  watch(() => {
    const { search } = state;
    const inView = dialog.open && shown.step === "result" && search ? retitled(search) : null;
    viewer.show(inView, viewedRow(inView));
    if (isBusy(before) && search?.id === before.id && !dialog.open) {
      if (search.first_answer && !before.first_answer) {
        toast("info", t("seeTab", { text: search.first_answer.text }));
      }
      if (["finished", "failed"].includes(search.state)) toast("info", t("searchFinished"));
    }
    before = search;
  });
}
