// Registers the node panels, the sidebar tab and the settings with ComfyUI.
import { app } from "../../scripts/app.js";
import { inOrderOfNeed } from "./choices.js";
import { element } from "./elements.js";
import { SELECTOR, decorate } from "./panels.js";
import { followServer, update } from "./service.js";
import { SETTINGS, followSettings, offerBackends } from "./settings.js";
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
    // A workflow saves the name and not its place, so the order is free.
    options.splice(0, Infinity, ...inOrderOfNeed(options));
    offerBackends(options);
  },
  nodeCreated: decorate,
  setup() {
    const href = new URL("style.css", import.meta.url);
    document.head.append(Object.assign(element("link"), { rel: "stylesheet", href }));
    followPrompts();
    followWaits();
    toastWhatIsNew();
    followSettings();
    addSidebarTab();
    followServer();
    // No event tells of a change of workflow tab once it is complete. Looking draws nothing anew.
    setInterval(() => document.hidden || update(), LOOK_EVERY_MS);
  },
});
