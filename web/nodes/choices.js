// The backends as lists show them: the everyday ones, and single kernels for those who ask.
import { app } from "../../../scripts/app.js";
import { state } from "../core/service.js";
import { t } from "../core/strings.js";

export const LIST_KERNELS = "AttentionRouter.listKernels";
const EVERYDAY = ["auto", "fastest", "sparse", "sage", "sdpa", "comfy"];
let backends = EVERYDAY;

export const choiceNamed = (name, page) => page?.choices.find((each) => each.name === name);
export const listsKernels = () => app.extensionManager.setting.get(LIST_KERNELS);

// A workflow saves the name and not its place, so the order is free.
export function offerBackends(names) {
  backends = [...new Set([...EVERYDAY, ...names])];
  return backends;
}

export const listedBackends = (chosen) =>
  backends.filter((name) => EVERYDAY.includes(name) || name === chosen || listsKernels());

// The chosen one must leave room for the widget's name, so the node's panel explains it.
export function choiceLabel(name, isChosen) {
  const choice = choiceNamed(name, state.page);
  if (choice?.lacking) return t("choiceLacking", { name });
  if (EVERYDAY.includes(name)) return t(`choice_${name}`);
  return choice && !isChosen ? t("choiceKernel", { name, about: choice.about }) : name;
}
