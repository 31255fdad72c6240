// The window of Find the fastest setting: first what it will run, and then what came of it.
import { app } from "../../../scripts/app.js";
import { bar, button, copyButton, element, quiet } from "../core/elements.js";
import { live } from "../core/live.js";
import { askSearch } from "./service.js";
import { resultTable } from "./table.js";
import { request, state, update, watch } from "../core/service.js";
import { duration, t, words } from "../core/strings.js";
import { toast } from "../report/toasts.js";
import { useSetting } from "./use_setting.js";
import { WipeViewer } from "./wipe_viewer.js";

const dialog = element("dialog", "ar-dialog");
const viewer = new WipeViewer();
// `step` is "checking", "plan" or "result". It is replaced, never changed.
let shown = { step: "result" };

const note = (severity, text) => element("div", `ar-finding ar-${severity}`, words(text));
const buttons = (...each) => element("div", "ar-buttons", each);

function change(changes) {
  shown = { ...shown, trouble: "", ...changes };
  update();
}

const trying = (work) => () =>
  Promise.resolve()
    .then(work)
    .catch((error) => change({ trouble: error.message }));

function primary(label, action) {
  const made = button(label, action);
  made.classList.add("ar-primary");
  return made;
}

function open(changes) {
  change(changes);
  if (!dialog.open) document.body.appendChild(dialog).showModal();
}

const plan = trying(async () => {
  open({ step: "checking" });
  // Unlike queueing, this leaves the seeds as they are.
  const { output, workflow } = await app.graphToPrompt();
  const sent = { prompt: output, workflow };
  change({ step: "plan", sent, plan: await request("trials/plan", sent), unticked: [] });
});

function planView({ plan: { trials, seconds, about, warnings }, sent, unticked }) {
  const isTicked = ({ name, state }) => state === "waiting" && !unticked.includes(name);
  const names = trials.filter(isTicked).map(({ name }) => name);
  const line = (trial) => {
    const { name, title, state } = trial;
    const box = Object.assign(element("input"), { type: "checkbox", name });
    box.checked = isTicked(trial);
    box.disabled = state !== "waiting" || name === "exact";
    box.addEventListener("change", () => {
      change({ unticked: box.checked ? unticked.filter((x) => x !== name) : [...unticked, name] });
      dialog.querySelector(`input[name=${name}]`).focus();
    });
    const text = words(state === "waiting" ? trial.about : trial.remark);
    return element("label", "ar-tick", box, element("b", "", words(title)), quiet(text));
  };
  const count = names.length;
  const start = primary("startSearch", () => {
    start.disabled = true;
    trying(async () => {
      await askSearch("start", { ...sent, trials: names });
      change({ step: "result", viewed: null });
    })();
  });
  return [
    element("p", "", t("searchIntro")),
    about.map((text) => element("p", "", words(text))),
    warnings.map((text) => note("warning", text)),
    element("div", "ar-ticks", trials.map(line)),
    element(
      "div",
      "ar-lead",
      seconds
        ? t("searchTakes", { count, time: duration(seconds * count) })
        : t("searchTakesUnknown", { count }),
    ),
    quiet(t("searchSmallPrint"), state.search && ` ${t("searchReplaces")}`),
    buttons(start),
  ];
}

const progressLine = () =>
  live(
    "ar-progress",
    () => [state.searchProgress],
    (progress) =>
      progress && [
        Object.assign(element("div", "", words(progress.text)), { role: "status" }),
        bar(progress.share),
        progress.seconds_left && quiet(t("timeLeft", { time: duration(progress.seconds_left) })),
      ],
  );

function viewedRow(search) {
  const rows = search?.rows.filter(({ footage }) => Object.keys(footage).length > 0) ?? [];
  const named = (wanted) => rows.find(({ name }) => name === wanted);
  const isLossy = ({ name }) => name !== "exact";
  const advised = named(search?.recommended);
  return named(shown.viewed) ?? [advised, ...rows].filter(Boolean).find(isLossy) ?? rows[0];
}

function resultView(search) {
  const use = (row) =>
    trying(async () => {
      const done = await useSetting(search, row);
      dialog.close();
      toast("ok", words(done));
    })();
  const view = ({ name }) => change({ viewed: name });
  const cancel = trying(() => askSearch("cancel", {}));
  const discard = trying(() => askSearch("discard", {}).then(() => dialog.close()));
  return [
    search.state === "running" && progressLine(),
    search.state === "cancelled" && note("info", t("searchCancelled")),
    search.reason &&
      element(
        "div",
        `ar-verdict ar-${search.recommended ? "ok" : "warning"}`,
        words(search.reason),
        " ",
        t("eyeDecides"),
      ),
    search.notes.map(({ severity, text }) => note(severity, text)),
    resultTable(search, viewedRow(search), view, use),
    quiet(t("tableSmallPrint")),
    search.state === "running"
      ? buttons(button("cancelSearch", cancel))
      : buttons(
          copyButton("copyMarkdown", search.markdown),
          button("searchAgain", plan),
          button("discardSearch", discard),
        ),
  ];
}

function dialogView(now, search) {
  const bodies = {
    checking: () => !now.trouble && element("div", "ar-outcome ar-busy", t("readingWorkflow")),
    plan: () => planView(now),
    result: () => (search ? resultView(search) : quiet(t("searchGone"))),
  };
  const close = button("close", () => dialog.close());
  return [
    element("div", "ar-spread", element("h3", "", t("findFastest")), close),
    now.trouble && note("error", now.trouble),
    bodies[now.step](),
  ];
}

const isRunning = () => state.search?.state === "running";
const showResult = () => open({ step: "result" });

export const searchButton = () => primary("findFastest", () => (isRunning() ? showResult : plan)());

// For the Attention tab.
export const searchBlock = () =>
  live(
    "ar-search-block",
    () => [state.search?.state],
    (stage) =>
      stage === "running"
        ? [progressLine(), buttons(button("showProgress", showResult))]
        : buttons(searchButton(), stage && button("showResult", showResult)),
  );

export function addSearchDialog() {
  dialog.append(
    live("ar-search", () => [shown, state.search], dialogView),
    viewer,
  );
  dialog.addEventListener("keydown", (event) => event.stopPropagation()); // ComfyUI's shortcuts
  dialog.addEventListener("close", () => dialog.open || dialog.remove());
  let wasRunning = false;
  watch(() => {
    const search = dialog.open && shown.step === "result" ? state.search : null;
    viewer.show(search, viewedRow(search));
    if (wasRunning && state.search?.state === "finished" && !dialog.open) {
      toast("info", t("searchFinished"));
    }
    wasRunning = isRunning();
  });
}
