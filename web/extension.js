// Registers the node panels, the sidebar tab and the settings with ComfyUI.
import { api } from "../../scripts/api.js";
import { app } from "../../scripts/app.js";
import { inOrderOfNeed } from "./choices.js";
import { element } from "./elements.js";
import { SELECTOR, decorate } from "./panels.js";
import { followServer, update } from "./service.js";
import { SETTINGS, followSettings, offerBackends } from "./settings.js";
import { addSidebarTab } from "./sidebar.js";
import { toastWhatIsNew } from "./toasts.js";
import { followPrompts, lookForOwnersAgain } from "./workflows.js";

// ComfyUI tells of a new graph before it has made that graph's tab the active one.
const soon = (action) => () => setTimeout(action);

app.registerExtension({
  name: "AttentionRouter",
  settings: SETTINGS,
  beforeRegisterNodeDef(_type, { name, input }) {
    if (name !== SELECTOR) return;
    const { options } = input.required.backend[1];
    // A workflow saves the name and not its place, so the order is free.
    options.splice(0, Infinity, ...inOrderOfNeed(options));
    offerBackends(options);
  },
  nodeCreated: decorate,
  afterConfigureGraph: soon(lookForOwnersAgain),
  setup() {
    const href = new URL("style.css", import.meta.url);
    document.head.append(Object.assign(element("link"), { rel: "stylesheet", href }));
    followPrompts();
    toastWhatIsNew();
    followSettings();
    addSidebarTab();
    followServer();
    const redraw = soon(() => update());
    api.addEventListener("graphChanged", redraw);
    app.canvas.canvas.addEventListener("litegraph:set-graph", redraw);
    app.ui.settings.addEventListener("Comfy.Locale.change", redraw);
  },
});
