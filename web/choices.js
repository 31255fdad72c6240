// The backends as lists show them: explained, and marked where this machine lacks them.
import { state } from "./service.js";
import { t, words } from "./strings.js";

const MOST_NEEDED = ["auto", "fastest", "sparse", "sage", "sdpa", "comfy"];

export const choiceNamed = (name, page) => page?.choices.find((each) => each.name === name);

export function inOrderOfNeed(names) {
  return [...new Set([...MOST_NEEDED.filter((name) => names.includes(name)), ...names])];
}

export function choiceLabel(name, isExplained = true) {
  const choice = choiceNamed(name, state.page);
  if (!choice) return name;
  const marked = choice.lacking ? `${name} (${t("notAvailable")})` : name;
  return isExplained ? `${marked}: ${words(choice.about)}` : marked;
}
