// The table of trials: how quick each was, and how close to exact.
import { button, element, primary, quiet } from "../core/elements.js";
import { seconds, t, words } from "../core/strings.js";

const SIGNS = { "at least": "≥ ", "at most": "≤ " };
const took = (value) => t("someSeconds", { count: seconds(value) });
const ratio = (value) => (value === null ? t("same") : `${value.toFixed(1)} dB`);
const graded = (tone, text) => element("div", `ar-grade ar-${tone}`, text);
const badge = (label) => element("div", "", element("span", `ar-badge ar-${label}`, t(label)));

// By its heading, each gives a row's cell, or nothing where the row has no such figure.
const FIGURES = {
  runSeconds: (row) => [
    element("b", "", took(row.seconds)),
    row.speed && quiet(`${row.speed.toFixed(2)}×`),
  ],
  attentionSeconds: (row) => row.attention_seconds && took(row.attention_seconds),
  peakVram: (row) =>
    row.peak_vram &&
    `${SIGNS[row.peak_vram_bound] ?? ""}${(row.peak_vram / 2 ** 30).toFixed(1)} GiB`,
  psnr: ({ measure }) =>
    measure &&
    measure.ssim !== null &&
    (measure.psnr === null && !measure.same_picture ? t("nearlySame") : ratio(measure.psnr)),
  ssim: ({ measure }) => measure?.ssim?.toFixed(3),
  sharpness: ({ measure }) =>
    typeof measure?.sharpness === "number" && `${Math.round(measure.sharpness * 100)}%`,
  sound: ({ measure }) => measure?.has_sound && ratio(measure.audio_snr),
};

// `fit` says how the result stands to the open workflow.
export function resultTable(search, viewed, fit, actions) {
  const { rows, recommended, first_answer } = search;
  const done = rows.filter(({ state }) => state === "done");
  const figures = Object.keys(FIGURES).filter((name) => done.some(FIGURES[name]));

  function offers(row) {
    const isBest = !fit.isStale && row.name === (first_answer?.trial ?? recommended);
    const isOpen = !fit.changed && row.name !== fit.in_use;
    const remember = row.models && button("rememberThis", () => actions.remember(row));
    if (remember) remember.title = row.models.join(", ");
    const canRender = ["left out", "failed"].includes(row.state) && !search.out_of_date;
    return [
      row.edits && isOpen && (isBest ? primary : button)("useThis", () => actions.use(row)),
      row.name === "now" && isOpen && button("goBack", () => actions.use(row)),
      (isBest || row === viewed) && remember,
      canRender && button("tryTrial", () => actions.render(row)),
    ];
  }

  function cells(row) {
    const { name, state, remark, grade, backends } = row;
    if (state !== "done") {
      const text = words(remark) || t(state === "running" ? "trial_running" : "trial_waiting");
      const why = state === "failed" ? graded("error", text) : quiet(text);
      const cell = element("td", "", element("div", "ar-spread", why, offers(row)));
      cell.colSpan = figures.length + 1;
      return [element("td", "", words(row.title)), cell];
    }
    const link = Object.assign(element("button", "ar-link", words(row.title)), { type: "button" });
    link.title = t("viewTrial");
    return [
      element(
        "td",
        "",
        link,
        quiet(backends.join(", ")),
        name === recommended && !fit.isStale && badge("recommended"),
        name === fit.in_use && badge("inUse"),
      ),
      figures.map((figure) => element("td", `ar-figure ar-${figure}`, FIGURES[figure](row) || "-")),
      element(
        "td",
        "",
        grade ? graded(grade.tone, words(grade.words)) : quiet(t("notMeasured")),
        quiet(words(remark)),
        quiet(words(row.no_edits)),
        row === viewed && words(row.no_models) !== words(remark) && quiet(words(row.no_models)),
        element("div", "ar-buttons", offers(row)),
      ),
    ];
  }

  function line(row) {
    const made = element("tr", row === viewed && "ar-viewed", cells(row));
    Object.assign(made.dataset, { trial: row.name, state: row.state });
    made.addEventListener("click", ({ target }) => {
      if (row.state === "done" && !target.matches(".ar-button")) actions.view(row);
    });
    return made;
  }

  const header = ["setting", ...figures, "closeness"].map((key) => element("th", "", t(key)));
  const order = ["done", "running", "failed", "waiting", "left out"];
  const lines = rows.toSorted((a, b) => order.indexOf(a.state) - order.indexOf(b.state)).map(line);
  return element("table", "ar-trials", element("tr", "", header), lines);
}
