// The Attention tab, which always shows the server's present state.
import { app } from "../../../scripts/app.js";
import { actionButton, dock } from "./actions.js";
import { element } from "../core/elements.js";
import { live } from "../core/live.js";
import { reportView } from "./report_view.js";
import { searchBlock } from "../search/dialog.js";
import { rememberedView } from "../search/remembered.js";
import { refresh, state } from "../core/service.js";
import { t } from "../core/strings.js";
import { originOf } from "../core/workflows.js";

// The last report stays when ComfyUI closes, since its commands are to be run then.
function body(page, trouble, actions, origin) {
  if (!page && !trouble) return element("div", "ar-outcome ar-busy", t("checking"));
  if (!page) return element("div", "ar-verdict ar-warning", t("retrying", { trouble }));
  return [
    !trouble && rememberedView(page.content.remembered, actions),
    reportView(page, trouble ? null : actions, origin, trouble),
    !trouble && element("div", "ar-buttons", actionButton(actions, "selfTest")),
    dock(actions),
  ];
}

export function addSidebarTab() {
  const heading = element("h3", "", "Attention Router");
  const search = searchBlock();
  const panel = live(
    "ar-sidebar",
    () => [state.page, state.trouble, state.actions, originOf(state.page?.content.run ?? {})],
    (...inputs) => [heading, !state.trouble && search, body(...inputs)],
  );
  app.extensionManager.registerSidebarTab({
    id: "attention-router",
    icon: "pi pi-bolt",
    title: t("tab"),
    // ComfyUI would show a key as it is in a language that we lack. This follows the language too.
    get label() {
      return t("tab");
    },
    tooltip: "Attention Router",
    type: "custom",
    render(container) {
      if (panel.parentElement === container) return;
      container.replaceChildren(panel);
      refresh();
    },
  });
}
