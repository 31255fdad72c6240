// The table of trials: how quick each was, and how close to exact.
import { button, element, quiet } from "../core/elements.js";
import { seconds, t, words } from "../core/strings.js";

const SIGNS = { "at least": "≥ ", "at most": "≤ " };
const took = (value) => t("someSeconds", { count: seconds(value) });
const ratio = (value) => (value === null ? t("same") : `${value.toFixed(1)} dB`);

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
  sound: ({ measure }) => measure?.has_sound && ratio(measure.audio_snr),
};

export function resultTable({ rows, recommended }, viewed, view, use) {
  const hasSound = rows.some(({ measure }) => measure?.has_sound);
  const figures = Object.keys(FIGURES).filter((name) => name !== "sound" || hasSound);

  function cells(row) {
    const { name, title, state, remark, grade, backends, edits } = row;
    if (state !== "done") {
      const text = words(remark) || t(`trial_${state}`);
      const cell = element("td", "", state === "failed" ? graded("error", text) : quiet(text));
      cell.colSpan = figures.length + 2;
      return [element("td", "", words(title)), cell];
    }
    const link = Object.assign(element("button", "ar-link", words(title)), { type: "button" });
    link.title = t("viewTrial");
    const isBest = name === recommended;
    const apply = edits && button("useThis", () => use(row));
    if (apply && isBest) apply.classList.add("ar-primary");
    return [
      element(
        "td",
        "",
        link,
        quiet(backends.join(", ")),
        isBest && element("span", "ar-badge", t("recommended")),
      ),
      figures.map((figure) => element("td", `ar-figure ar-${figure}`, FIGURES[figure](row) || "-")),
      element(
        "td",
        "",
        grade && graded(grade.tone, words(grade.words)),
        quiet(words(remark)),
        quiet(words(row.no_edits)),
      ),
      element("td", "", apply),
    ];
  }

  function line(row) {
    const made = element("tr", row === viewed && "ar-viewed", cells(row));
    Object.assign(made.dataset, { trial: row.name, state: row.state });
    made.addEventListener("click", ({ target }) => {
      if (row.state === "done" && !target.matches(".ar-button")) view(row);
    });
    return made;
  }

  const header = ["setting", ...figures, "closeness", ""].map((key) => element("th", "", t(key)));
  return element("table", "ar-trials", element("tr", "", header), rows.map(line));
}

const graded = (tone, text) => element("div", `ar-grade ar-${tone}`, text);
