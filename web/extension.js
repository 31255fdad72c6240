// Registers the node panels, the sidebar tab and the settings with ComfyUI.
import { app } from "../../scripts/app.js";
import { offerBackends } from "./nodes/choices.js";
import { element } from "./core/elements.js";
import { decorate } from "./nodes/panels.js";
import { addSearchDialog } from "./search/dialog.js";
import { followSearch } from "./search/service.js";
import { SELECTOR, followSelectors, selectorMenu } from "./nodes/selector_widgets.js";
import { followServer, update } from "./core/service.js";
import { SETTINGS, followSettings } from "./settings.js";
import { addSidebarTab } from "./report/sidebar.js";
import { toastWhatIsNew } from "./report/toasts.js";
import { followWaits } from "./nodes/waits.js";
import { followPrompts } from "./core/workflows.js";

const LOOK_EVERY_MS = 200;

app.registerExtension({
  name: "AttentionRouter",
  settings: SETTINGS,
  beforeRegisterNodeDef(_type, { name, input }) {
    if (name !== SELECTOR) return;
    const { options } = input.required.backend[1];
    options.splice(0, Infinity, ...offerBackends(options));
  },
  nodeCreated: decorate,
  getNodeMenuItems: selectorMenu,
  setup() {
    const href = new URL("style.css", import.meta.url);
    document.head.append(Object.assign(element("link"), { rel: "stylesheet", href }));
    followPrompts();
    followWaits();
    toastWhatIsNew();
    followSettings();
    followSelectors();
    addSidebarTab();
    addSearchDialog();
    followServer();
    followSearch();
    // No event tells of a change of workflow tab once it is complete. Looking draws nothing anew.
    setInterval(() => document.hidden || update(), LOOK_EVERY_MS);
  },
});
