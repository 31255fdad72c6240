// The Attention tab, which always shows the server's present state.
import { app } from "../../scripts/app.js";
import { actionButton, actionStatus } from "./actions.js";
import { element, quiet } from "./elements.js";
import { live } from "./live.js";
import { reportView } from "./report_view.js";
import { refresh, state } from "./service.js";
import { t } from "./strings.js";

function body(page, trouble, isRunning, actions) {
  if (trouble) {
    const text = `${t(trouble)} ${t("This page tries again by itself.")}`;
    return element("div", "ar-verdict ar-warning", text);
  }
  if (!page) return element("div", "ar-outcome ar-busy", t("Checking the install"));
  const slots = ["selfTest", "clear"];
  return [
    isRunning && quiet(t("A prompt is running. This page is updated when it ends.")),
    reportView(page, actions),
    element(
      "div",
      "ar-buttons",
      slots.map((name) => actionButton(actions, name)),
    ),
    slots.map((slot) => actionStatus(actions, slot)),
  ];
}

export function addSidebarTab() {
  const panel = live(
    "ar-sidebar",
    () => [state.page, state.trouble, state.isRunning, state.actions],
    (...inputs) => [element("h3", "", "Attention Router"), body(...inputs)],
  );
  app.extensionManager.registerSidebarTab({
    id: "attention-router",
    icon: "pi pi-bolt",
    title: "Attention",
    tooltip: "Attention Router",
    type: "custom",
    render(container) {
      if (panel.parentElement === container) return;
      container.replaceChildren(panel);
      refresh();
    },
  });
}
