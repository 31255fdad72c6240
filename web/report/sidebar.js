// The Attention tab, which always shows the server's present state.
import { app } from "../../../scripts/app.js";
import { actionButton, dock } from "./actions.js";
import { element } from "../core/elements.js";
import { live } from "../core/live.js";
import { originText, reportView } from "./report_view.js";
import { searchBlock } from "../search/dialog.js";
import { rememberedView } from "../search/remembered.js";
import { refresh, state } from "../core/service.js";
import { t } from "../core/strings.js";
import { HERE, originOf } from "../core/workflows.js";

// The last report stays when ComfyUI closes, since its commands are to be run then.
function body(page, trouble, actions, origin) {
  const warning =
    trouble && element("div", "ar-verdict ar-warning", t(page ? "stale" : "retrying", { trouble }));
  if (!page) return warning || element("div", "ar-outcome ar-busy", t("checking"));
  const names = ["selfTest", page.content.demotions.length > 0 && "retry"].filter(Boolean);
  const buttons = names.map((name) => actionButton(actions, name));
  return [
    warning,
    origin !== HERE && element("div", "ar-origin", originText(origin)),
    !trouble && rememberedView(page.content.remembered, actions),
    reportView(page, trouble ? null : actions),
    !trouble && element("div", "ar-buttons", buttons),
    dock(actions),
  ];
}

export function addSidebarTab() {
  const search = searchBlock();
  const panel = live(
    "ar-sidebar",
    () => [state.page, state.trouble, state.actions, originOf(state.page?.content.run ?? {})],
    (...inputs) => [
      element("h3", "", "Attention Router"),
      !state.trouble && search,
      body(...inputs),
    ],
  );
  app.extensionManager.registerSidebarTab({
    id: "attention-router",
    icon: "pi pi-bolt",
    title: t("tab"),
    label: "attentionRouter.tab", // ComfyUI looks it up, and so follows a change of language
    tooltip: "Attention Router",
    type: "custom",
    render(container) {
      if (panel.parentElement === container) return;
      container.replaceChildren(panel);
      refresh();
    },
  });
}
