// What a search would render, and the choice of its stages and trials.
import { element, folded, quiet } from "../core/elements.js";
import { duration, t, words } from "../core/strings.js";

function tick(name, isTicked, isFixed, onChange) {
  const box = Object.assign(element("input"), { type: "checkbox", name, disabled: isFixed });
  box.checked = isTicked;
  box.addEventListener("change", () => onChange(box.checked));
  return box;
}

const toggled = (list, name, isIn) => (isIn ? [...list, name] : list.filter((x) => x !== name));
const total = (trials) => trials.reduce((sum, { estimate }) => sum + estimate, 0);

function stagesView(stages, leftOut, choose) {
  const line = ({ id, label }) => {
    const isIn = !leftOut.includes(id);
    const isLast = isIn && leftOut.length === stages.length - 1;
    const box = tick(`stage-${id}`, isIn, isLast, (on) => choose(toggled(leftOut, id, !on)));
    return element("label", "ar-stage-tick", box, words(label));
  };
  return [
    element("h4", "", t("searchStages")),
    element("div", "ar-buttons", stages.map(line)),
    quiet(t("stagesSmallPrint")),
  ];
}

function trialsView({ trials, expected, has_result }) {
  const isReused = ({ name }) => name === "now" && has_result;
  const place = (trial) => {
    if (expected.includes(trial.name)) return expected.indexOf(trial.name);
    return isReused(trial) ? -1 : trials.length + (trial.state !== "waiting");
  };
  const line = (trial) => {
    const { name, title, state, about, remark, estimate } = trial;
    const number = expected.indexOf(name) + 1;
    const role = number ? t("planExpected", { number }) : t("planMaybe");
    const time = estimate && quiet(t("aboutTime", { time: duration(estimate) }));
    const isOpen = state === "waiting" && expected.length > 0;
    return element(
      "div",
      `ar-planned${number || isReused(trial) ? "" : " ar-unplanned"}`,
      element("b", "", words(title)),
      element("div", "", isReused(trial) ? t("planReused") : isOpen && [role, time]),
      quiet(words(remark || about)),
    );
  };
  return element("div", "ar-ticks", trials.toSorted((a, b) => place(a) - place(b)).map(line));
}

function timeText({ trials, expected, seconds, has_result }, byHand) {
  const named = (names) => trials.filter(({ name }) => names.includes(name));
  if (!expected.length && !byHand.length) return t("nothingToRender");
  if (!trials[0].estimate) return t("searchTakesUnknown");
  if (byHand.length) {
    const rendered = [...byHand, "exact"].filter((name) => name !== "now" || !has_result);
    return t("searchTakesByHand", { time: duration(total(named(rendered))) });
  }
  const first = total(named(expected.slice(0, has_result ? 1 : 2)));
  return t("searchTakes", { first: duration(first), time: duration(seconds) });
}

// `choose` is given the samplers to leave out, and `chooseTrials` the trials that are ticked.
export function planView({ plan, leftOut, byHand }, choose, chooseTrials) {
  const line = ({ name, title }) => {
    const isFixed = name === "exact" && byHand.some((each) => each !== name);
    const onChange = (on) => chooseTrials(toggled(byHand, name, on), name);
    const box = tick(name, isFixed || byHand.includes(name), isFixed, onChange);
    return element("label", "ar-stage-tick", box, words(title));
  };
  return [
    element("p", "", t("searchIntro")),
    plan.about.map((text) => element("p", "", words(text))),
    plan.warnings.map((text) => element("div", "ar-finding ar-warning", words(text))),
    plan.stages.length > 1 && stagesView(plan.stages, leftOut, choose),
    !byHand.length && trialsView(plan),
    folded("by hand", t("byHand"), element("div", "ar-buttons", plan.trials.map(line))),
    element("div", "ar-lead", timeText(plan, byHand)),
  ];
}
