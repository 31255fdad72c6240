// Registers the node panels, the sidebar tab and the settings with ComfyUI.
import { api } from "../../scripts/api.js";
import { app } from "../../scripts/app.js";
import { offerBackends } from "./nodes/choices.js";
import { element } from "./core/elements.js";
import { decorate } from "./nodes/panels.js";
import { addSearchDialog } from "./search/dialog.js";
import { followSearch } from "./search/service.js";
import { SELECTOR, followSelectors, selectorMenu } from "./nodes/selector_widgets.js";
import { followServer, lookSoon, runEach } from "./core/service.js";
import { SETTINGS, followSettings } from "./settings.js";
import { addSidebarTab } from "./report/sidebar.js";
import { toastWhatIsNew } from "./report/toasts.js";
import { followWaits } from "./nodes/waits.js";
import { followPrompts } from "./core/workflows.js";

function addStyle() {
  const href = new URL("style.css", import.meta.url);
  document.head.append(Object.assign(element("link"), { rel: "stylesheet", href }));
}

// Whatever the user does may change the workflow that is shown, a selector or the language.
function followCanvas() {
  for (const event of ["pointerup", "keyup", "litegraph:set-graph"]) {
    window.addEventListener(event, lookSoon, { capture: true, passive: true });
  }
  api.addEventListener("graphChanged", lookSoon);
  app.ui.settings.addEventListener("Comfy.Locale.change", lookSoon);
}

app.registerExtension({
  name: "AttentionRouter",
  settings: SETTINGS,
  beforeRegisterNodeDef(_type, { name, input }) {
    if (name !== SELECTOR) return;
    const { options } = input.required.backend[1];
    options.splice(0, Infinity, ...offerBackends(options));
  },
  nodeCreated(node) {
    decorate(node);
    lookSoon();
  },
  afterConfigureGraph: lookSoon,
  getNodeMenuItems: selectorMenu,
  setup: () =>
    runEach([
      addStyle,
      followPrompts,
      followWaits,
      toastWhatIsNew,
      followSettings,
      followSelectors,
      addSidebarTab,
      addSearchDialog,
      followServer,
      followSearch,
      followCanvas,
    ]),
});
