// Registers the node panels, the sidebar tab and the settings with ComfyUI.
import { app } from "../../scripts/app.js";
import { offerBackends } from "./choices.js";
import { element } from "./elements.js";
import { decorate } from "./panels.js";
import { addSearchDialog } from "./search_dialog.js";
import { followSearch } from "./search_service.js";
import { SELECTOR, followSelectors, selectorMenu } from "./selector_widgets.js";
import { followServer, update } from "./service.js";
import { SETTINGS, followSettings } from "./settings.js";
import { addSidebarTab } from "./sidebar.js";
import { toastWhatIsNew } from "./toasts.js";
import { followWaits } from "./waits.js";
import { followPrompts } from "./workflows.js";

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
