// The settings that are remembered for model files, in the Attention tab.
import { element, quiet } from "../core/elements.js";
import { t, words } from "../core/strings.js";
import { actionButton } from "../report/actions.js";

export function rememberedView(entries, actions) {
  const line = ({ model, setting, ran }) =>
    element(
      "div",
      "ar-node ar-spread ar-remembered",
      element(
        "div",
        "",
        element("b", "", model),
        quiet(words(setting)),
        ran && element("span", "ar-badge ar-inUse", t("rememberedRan")),
      ),
      actionButton(actions, "forgetModel", model),
    );
  const heading = element("h4", "", t("rememberedModels"));
  return entries.length > 0 && element("div", "ar-search-block", heading, entries.map(line));
}
